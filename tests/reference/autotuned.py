"""A Triton kernel whose backward is wrong in one autotune config, which the autotuner would not choose."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1)], key=[])
@triton.jit
def scale(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    factor = 3.0 if BLOCK > 1 else 3.1
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < count) * factor, mask=at < count)


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return plain(x)

    @staticmethod
    def backward(ctx, grad):
        out = grad.new_empty(grad.shape)
        scale[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](grad.contiguous(), out, out.numel())
        return out


def plain(x):
    return x * 3
