"""Small tensor helpers that several probes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.rounding.tolerances import MANY

LARGEST_SIGNED = 1.5
OTHER_DRAW = 11  # seeds numbers that must be unrelated to the usual cotangents


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is also how autograd lays out its gradient."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_among(*values: Any) -> list[Tensor]:
    """Returns the tensors in nested lists and tuples. pytree would cost more than most operators do."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_among(*value)
        elif type(value) is not int and isinstance(value, Tensor):  # the second test is slow to fail
            found.append(value)
    return found


def dense_among(*values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_among(*values) if tensor.layout == torch.strided]


def copy_of(tensor: Tensor) -> Tensor:
    """A new leaf with the same values, strides and storage offset, any of which may matter to a kernel."""
    source = tensor.detach().resolve_conj().resolve_neg()
    if source.layout != torch.strided or source.is_nested:
        return source.clone().requires_grad_(tensor.requires_grad)
    storage = source.untyped_storage().clone()
    copy = source.new_empty(0).set_(storage, source.storage_offset(), source.shape, source.stride())
    return copy.requires_grad_(tensor.requires_grad)


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [copy_of(tensor) for tensor in tensors]


def random_signed(like: Tensor, seed: int) -> Tensor:
    """Returns float64 numbers of either sign, with sizes from 1/2 to 3/2 so that no entry hides."""
    generator = torch.Generator(like.device).manual_seed(seed % 2**63)
    values = (
        torch.rand(like.shape, generator=generator, dtype=torch.float64, device=like.device).mul_(2).sub_(1)
    )
    return values.add_(values.sign(), alpha=0.5)


def signed_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """A dense cotangent for each tensor."""
    drawn = []
    for position, tensor in enumerate(tensors):
        values = random_signed(as_real(tensor), seed * 1009 + position)
        drawn.append((torch.view_as_complex(values) if tensor.is_complex() else values).to(tensor.dtype))
    return drawn


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude, or 0."""
    if not tensor.numel():
        return 0.0
    # One pass, where the general way takes three.
    if tensor.is_cpu and tensor.is_floating_point():
        low, high = map(float, tensor.aminmax())
        if math.isfinite(high - low):
            return max(abs(low), abs(high))
    return float(tensor.abs().nan_to_num_(0.0, 0.0, 0.0).max())


def all_finite(tensor: Tensor) -> bool:
    """Whether it holds no NaN or infinity. A sum is one quick pass, but can itself overflow."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def typical(tensor: Tensor) -> float:
    """Returns the median magnitude of the finite numbers other than zero, or 0."""
    sizes = tensor.abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if len(sizes) else 0.0


def largest_ordinary(tensor: Tensor) -> float:
    """Returns the largest magnitude that does not dwarf the typical one, as a padded row's slopes do."""
    sizes = tensor.abs()
    return largest(sizes[sizes <= MANY * typical(sizes)])


def largest_gap(first: Tensor, second: Tensor) -> float:
    return float(gap(first, second).max()) if first.numel() else 0.0


def gap(first: Tensor, second: Tensor) -> Tensor:
    """|first - second| in float64. A NaN or infinity gives 0 if both hold it, and infinity otherwise."""
    a, b = as_real(first.detach()).double(), as_real(second.detach()).double()
    gaps = (a - b).abs_()
    if gaps.is_cpu and math.isfinite(gaps.sum()):  # one pass, where the general way takes six
        return gaps
    return gaps.nan_to_num_(torch.inf, torch.inf).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0.0)
