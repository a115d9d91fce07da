"""Confirms a failure at a large size with nothing of ours: `confirm.py NAME [BATCH]...`.

NAME is an op of reference/released/current.yaml or more.yaml, whose release must be on PYTHONPATH. It calls
the kernel on random inputs, by default just under 2^31 elements and just over, and compares the last sample's
results with those of a call on that sample alone.
"""

import math
import sys
from importlib import import_module
from pathlib import Path

import torch
import yaml

RELEASED = Path(__file__).resolve().parents[1] / "reference" / "released"
sys.path.insert(0, str(RELEASED))
specs = import_module("confirm")  # the one in that folder


def op_named(name):
    documents = (yaml.safe_load((RELEASED / file).read_text()) for file in ("current.yaml", "more.yaml"))
    return next(spec["defaults"] | op for spec in documents for op in spec["ops"] if op["name"] == name)


def first_output(kernel, arguments):
    outputs = kernel(*arguments)
    return outputs[0] if isinstance(outputs, tuple) else outputs


def drawn_like(tensor, batch):
    shape, kind = (batch, *tensor.shape[1:]), {"dtype": tensor.dtype, "device": tensor.device}
    if tensor.is_floating_point():
        return torch.randn(shape, **kind).requires_grad_(tensor.requires_grad)
    return torch.randint(int(tensor.max()) + 1, shape, **kind)


def last_results(kernel, arguments, batched):
    """Returns the last sample's output, and its gradient if the samples have one."""
    output = first_output(kernel, arguments)
    last = output.detach()[-1].float().clone()
    if not arguments[batched[0]].requires_grad:
        return [last]
    cotangent = torch.zeros_like(output)
    cotangent[-1] = torch.arange(1, last.numel() + 1, device=last.device).sin().view_as(last)
    (gradient,) = torch.autograd.grad(output, arguments[batched[0]], cotangent)
    return [last, gradient[-1].float().clone()]


def error_at(kernel, arguments, batched, batch):
    large = [drawn_like(value, batch) if at in batched else value for at, value in enumerate(arguments)]
    alone = [value[-1:].clone() if at in batched else value for at, value in enumerate(large)]
    pairs = zip(last_results(kernel, alone, batched), last_results(kernel, large, batched), strict=True)
    return max(float((b - a).abs().nan_to_num(math.inf).max() / a.abs().max()) for a, b in pairs)


def main(name, *batches):
    op = op_named(name)
    kernel, arguments = specs.load(op["target"]), list(specs.arguments_of(op).values())
    output = first_output(kernel, arguments)
    batched = [
        at for at, value in enumerate(arguments) if getattr(value, "shape", ())[:1] == output.shape[:1]
    ]
    most = 2**31 // max(tensor[0].numel() for tensor in (output, *(arguments[at] for at in batched)))
    for batch in map(int, batches or (most - most // 64, most + most // 64)):
        try:
            print(f"{name} at a batch of {batch:,}: off by {error_at(kernel, arguments, batched, batch):.0%}")
        except RuntimeError as error:
            sys.exit(f"{name} at a batch of {batch:,}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
