"""What a user would write in our place, in plain torch: by_hand.py SPEC NAME...

An op with a reference is compared with it once. Any other gets one stock check, of its parameters too.
"""

import importlib
import sys
from pathlib import Path

import torch
import yaml

_TOLERANCE = 0.05  # of each result's norm


def imported(symbol):
    module, name = symbol.split(":")
    found = getattr(importlib.import_module(module.removesuffix(".py")), name)
    return found.apply if isinstance(found, type) and issubclass(found, torch.autograd.Function) else found


def drawn(tensor, op):
    shape = [op.get("params", {}).get(size, size) for size in tensor["shape"]]
    if tensor.get("init") == "randint":
        return torch.randint(op["params"][tensor["high"]], shape, device=op["device"])
    values = torch.empty(shape, dtype=getattr(torch, op["dtypes"][0]), device=op["device"])
    if tensor.get("init") == "uniform":
        return values.uniform_(tensor["low"], tensor["high"]).requires_grad_()
    return values.normal_().requires_grad_()


def results(function, inputs):
    copies = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    outputs = function(*copies)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    values = [output.detach().clone() for output in outputs]
    torch.manual_seed(1)
    return *values, *torch.autograd.grad(outputs, copies, [torch.randn_like(output) for output in outputs])


def agrees(op):
    function, inputs = imported(op["target"]), [drawn(tensor, op) for tensor in op["inputs"].values()]
    if "reference" in op:
        pairs = zip(results(function, inputs), results(imported(op["reference"]), inputs), strict=True)
        return all((own - plain).float().norm() < _TOLERANCE * plain.float().norm() for own, plain in pairs)
    if "constructor" not in op:
        return torch.autograd.gradcheck(function, inputs, raise_exception=False)
    module = function(*op["constructor"])
    # Stock shifts the parameters in place, so the module sees each step.
    return torch.autograd.gradcheck(
        lambda *tensors: module(*tensors[: len(inputs)]),
        [*inputs, *module.parameters()],
        raise_exception=False,
    )


def main():
    spec = yaml.safe_load(Path(sys.argv[1]).read_text())
    ops = [spec.get("defaults", {}) | op for op in spec["ops"] if op["name"] in sys.argv[2:]]
    torch.manual_seed(0)
    print(f"{sum(map(agrees, ops))} of {len(ops)} pass")


if __name__ == "__main__":
    main()
