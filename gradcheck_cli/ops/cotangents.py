"""Unusual forms in which autograd may hand over a tensor, for the contract probe and its scripts alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def transposed(tensor: Tensor) -> Tensor:
    """Returns the values with their axes in reverse order in memory."""
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


def stride_zero(tensor: Tensor) -> Tensor:
    """Returns a view with strides of 0, as .sum().backward() sends. A dense read stays in its storage."""
    return tensor.contiguous().as_strided(tensor.shape, [0] * tensor.dim())


def sliced(tensor: Tensor) -> Tensor:
    """Returns the values with gaps, which hold other numbers: a dense read is wrong but stays in bounds."""
    if not tensor.dim():
        return tensor
    # By copies alone, since older torch cannot stack or roll float8.
    values, pairs = tensor.flatten(), tensor.new_empty(tensor.numel(), 2)
    pairs[:, 0], pairs[1:, 1], pairs[:1, 1] = values, values[:-1], values[-1:]
    return pairs.view(*tensor.shape, 2)[..., 0]


class Unused(torch.autograd.Function):
    """Sends None for a grad_output, as autograd does for an output that nothing uses."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> None:
        return None
