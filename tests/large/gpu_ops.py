"""A Triton kernel that doubles its input, with the faults that show only at a large size."""

import torch
import triton
import triton.language as tl


@triton.jit
def double_rows(source, target, count, WIDTH: tl.constexpr, AXIS: tl.constexpr, WIDE: tl.constexpr):
    row = tl.program_id(AXIS)
    if WIDE:
        row = row.to(tl.int64)
    offsets = row * WIDTH + tl.arange(0, WIDTH)
    inside = (offsets >= 0) & (offsets < count)  # so an offset that has wrapped touches nothing
    tl.store(target + offsets, 2 * tl.load(source + offsets, mask=inside), mask=inside)


def doubled(x, *, axis=0, wide=True):
    x = x.contiguous()
    out = torch.zeros_like(x)
    double_rows[(1, len(x)) if axis else (len(x),)](x, out, x.numel(), x.shape[1], axis, wide)
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return doubled(x, axis=int(fault == "grid"), wide=fault != "forward")

    @staticmethod
    def backward(ctx, cotangent):
        return doubled(cotangent, wide=ctx.fault != "backward"), None


def plain(x, fault):
    return 2 * x


def keeps_much(x, fault):
    """Saves 100 tensors of its input's size for the backward."""
    total = x
    for _ in range(100):
        total = total.abs()
    return total
