"""A second opinion on a spec's ops, which uses nothing of gradcheck-doctor.

For each op and case it prints a line of JSON. That gives each output's and gradient's distance from the
reference in float64, as a share of its norm: first the kernel's, then the reference's in the spec's dtype.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import torch
import yaml


def load(symbol):
    module, name = symbol.split(".py:")
    return getattr(importlib.import_module(module), name)


def draw(given, dtype, device):
    if not isinstance(given, dict):
        return given
    if "high" in given:
        return torch.randint(given["high"], given["shape"], device=device)
    values = torch.randn(given["shape"], device=device) * given.get("scale", 1) + given.get("offset", 0)
    return values.to(dtype).requires_grad_()


def arguments_of(op):
    """Returns them by name."""
    dtype, device = getattr(torch, op["dtypes"][0]), op["device"]
    torch.manual_seed(0)
    if "inputs" in op:
        return {name: draw(given, dtype, device) for name, given in op["inputs"].items()}
    params = {name: value[0] if isinstance(value, list) else value for name, value in op["params"].items()}
    names = inspect.signature(load(op["reference"])).parameters
    return dict(zip(names, load(op["factory"])(dtype, device, **params), strict=True))


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def transposed(tensor):
    """The same values, with the last two axes swapped in memory."""
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def broadcast(tensor):
    """One value with strides of 0, as `sum` sends back. The storage stays whole, for kernels that overrun."""
    return tensor.as_strided(tensor.shape, [0] * tensor.ndim)


def as_drawn(tensor):
    return tensor


def results_of(function, arguments, *, wide=False, inputs=as_drawn, cotangents=as_drawn, frozen=None):
    """Runs one forward and one backward, on copies. A gradient of None counts as zero."""
    leaves = {
        name: value.detach().to(torch.float64 if wide else value.dtype)
        for name, value in arguments.items()
        if is_float(value)
    }
    checked = {
        name: leaf.requires_grad_()
        for name, leaf in leaves.items()
        if arguments[name].requires_grad and name != frozen
    }
    outputs = function(*(arguments | {name: inputs(leaf.clone()) for name, leaf in leaves.items()}).values())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {index}": output.detach().clone() for index, output in enumerate(outputs)}
    torch.manual_seed(1)
    pulls = [cotangents(torch.randn(y.shape, device=y.device).bfloat16().to(y.dtype)) for y in outputs]
    gradients = torch.autograd.grad(outputs, list(checked.values()), pulls, materialize_grads=True)
    return results | {f"grad {name}": gradient for name, gradient in zip(checked, gradients, strict=True)}


def distance(result, truth):
    return float((result.double() - truth).norm() / truth.norm())


def errors_of(op, arguments, case):
    kernel = results_of(load(op["target"]), arguments, **case)
    native = results_of(load(op["reference"]), arguments, **case)
    truth = results_of(load(op["reference"]), arguments, wide=True, **case)
    return {name: [distance(each[name], exact) for each in (kernel, native)] for name, exact in truth.items()}


def cases_of(op, arguments):
    trained = [name for name, value in arguments.items() if is_float(value) and value.requires_grad]
    return {
        "as given": {},
        "transposed cotangents": {"cotangents": transposed},
        "broadcast cotangents": {"cotangents": broadcast},
        "transposed inputs": {"inputs": transposed},
        **{f"{name} frozen": {"frozen": name} for name in trained if op.get("explore")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--only", action="append", help="an op's name; may be repeated")
    options = parser.parse_args()
    spec = yaml.safe_load(options.spec.read_text())
    # Last first, so that it and a run beside it do not both compile the same kernel at once.
    for op in (spec.get("defaults", {}) | entry for entry in reversed(spec["ops"])):
        if options.only and op["name"] not in options.only:
            continue
        arguments = arguments_of(op)
        for name, case in cases_of(op, arguments).items():
            try:
                measured = {"errors": errors_of(op, arguments, case)}
            except Exception as error:
                measured = {"raised": repr(error)}
            print(json.dumps({"op": op["name"], "case": name, **measured}), flush=True)


if __name__ == "__main__":
    main()
