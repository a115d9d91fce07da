"""Tells when two tensors hold the same numbers, in another dtype, device or order of axes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real

_MOST_AXES = 5


@dataclass(frozen=True)
class LayoutChange:
    """How to turn a tensor into its counterpart on the other side."""

    order: tuple[int, ...] | None
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.keeping_dtype(tensor).to(self.dtype)

    def keeping_dtype(self, tensor: Tensor) -> Tensor:
        ordered = tensor.permute(self.order).contiguous() if self.order else tensor
        return ordered.reshape(self.shape).to(self.device)


def layouts_between(tensor: Tensor, other: Tensor) -> list[LayoutChange]:
    """Returns each way in which their shapes fit, the plainest first."""
    if tensor.numel() != other.numel() or tensor.is_complex() != other.is_complex():
        return []
    orders = list(itertools.permutations(range(tensor.dim())))[1:] if tensor.dim() <= _MOST_AXES else []
    fitting = [order for order in orders if tuple(tensor.shape[axis] for axis in order) == other.shape]
    return [LayoutChange(order, other.shape, other.dtype, other.device) for order in (None, *fitting)]


def equal_layouts(tensor: Tensor, other: Tensor) -> list[LayoutChange]:
    """Returns each layout in which they are equal, once both have the narrower dtype."""
    narrower = min(tensor.dtype, other.dtype, key=lambda dtype: dtype.itemsize)

    def fits(layout: LayoutChange) -> bool:
        first, second = (each.detach().to(narrower) for each in (layout(tensor), other))
        return torch.equal(first, second) or bool(((first == second) | first.isnan() & second.isnan()).all())

    return list(filter(fits, layouts_between(tensor, other)))


def closest_layout(tensor: Tensor, other: Tensor) -> LayoutChange | None:
    return min(layouts_between(tensor, other), key=lambda way: distance(other, way(tensor)), default=None)


def distance(first: Tensor, second: Tensor) -> float:
    """Returns their difference as a share of their size. It only ranks candidates, so a norm will do."""
    a, b = (
        as_real(each.detach().to(first.device)).float().nan_to_num(0.0, 0.0, 0.0) for each in (first, second)
    )
    sizes = torch.stack([(a - b.reshape(a.shape)).norm(), a.norm(), b.norm()]).tolist()
    return float(sizes[0] / (max(sizes[1:]) or 1.0))
