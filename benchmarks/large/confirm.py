"""Confirms an overflow with nothing of ours: `confirm.py NAME`, with the release on PYTHONPATH.

It calls the kernel on random inputs just under 2^31 elements and just over, and compares the last sample's
results with those of a call on that sample alone.
"""

import math
import sys
from importlib import import_module

import more_ops as more
import torch

liger = import_module("liger_ops")
ROWS, WEIGHT = (None, 1024), (1024,)
# Each op with its inputs' shapes. None is the batch.
OPS = {
    "liger-rms-norm": (liger.rms_norm, ROWS, WEIGHT),
    "liger-rope": (
        lambda q, k, t: liger.rope(q, k, t.detach(), t.detach())[0],
        (None, 8, 256, 64),
        (None, 4, 256, 64),
        (1, 256, 64),
    ),
    "liger-group-norm": (lambda x, w, b: liger.group_norm(x, w, b, 32), (None, 1024, 64), WEIGHT, WEIGHT),
    "mamba-rms-norm": (more.mamba_rms_norm, ROWS, WEIGHT),
    "mamba-layer-norm": (more.mamba_layer_norm, ROWS, WEIGHT, WEIGHT),
    "mamba-gated-rms-norm": (more.mamba_gated_rms_norm, ROWS, ROWS, WEIGHT),
    "mamba-swiglu": (more.mamba_swiglu, ROWS),
}


def last_results(op, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = op(*inputs)
    last = output.detach()[-1].float().clone()
    cotangent = torch.zeros_like(output)
    cotangent[-1] = torch.arange(last.numel(), device="cuda").sin().view_as(last)
    (gradient,) = torch.autograd.grad(output, inputs[0], cotangent)
    return last, gradient[-1].float().clone()


def error_at(op, shapes, batch):
    inputs = [torch.randn([size or batch for size in s], device="cuda", dtype=torch.bfloat16) for s in shapes]
    alone = last_results(op, [(t if s[0] else t[-1:]).clone() for t, s in zip(inputs, shapes, strict=True)])
    pairs = zip(last_results(op, inputs), alone, strict=True)
    return max(
        float((got - right).abs().nan_to_num(math.inf).max() / right.abs().max()) for got, right in pairs
    )


def main(name):
    op, *shapes = OPS[name]
    most = 2**31 // math.prod(shapes[0][1:])
    for batch in (most - most // 64, most + most // 64):
        try:
            print(f"{name} at a batch of {batch:,}: off by {error_at(op, shapes, batch):.0%}")
        except RuntimeError as error:
            sys.exit(f"{name} at a batch of {batch:,}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main(sys.argv[1])
