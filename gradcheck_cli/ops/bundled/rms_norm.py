"""RMSNorm as a fused 16-bit kernel computes it, with a fault that such kernels have shipped with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_EPSILON = 1e-6


def plain(x: Tensor, weight: Tensor) -> Tensor:
    return weight * x * (x.square().mean(-1, keepdim=True) + _EPSILON).rsqrt()


class NarrowSum(torch.autograd.Function):
    """Computes in float32, but adds the weight's gradient up row by row in the weight's own dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.scale = (x.float().square().mean(-1, keepdim=True) + _EPSILON).rsqrt()
        ctx.save_for_backward(x, weight)
        return (weight * (x * ctx.scale)).to(x.dtype)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        unit, pulled = x * ctx.scale, cotangent.float() * weight
        of_x = ctx.scale * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
        of_weight = torch.zeros_like(weight)
        for row in cotangent * unit:
            of_weight += row
        return of_x.to(x.dtype), of_weight
