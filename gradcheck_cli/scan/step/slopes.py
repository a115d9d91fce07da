"""Directional differences with error bars. A kink or a jump only widens the bar."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import NUMBERS_AT_ONCE
from gradcheck_cli.numerics.directional import change_per_step
from gradcheck_cli.ops.tensors import as_real
from gradcheck_cli.rounding.tolerances import FEW_ULPS, MANY
from gradcheck_cli.scan.step.large import in_blocks

OFFSETS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # in steps
_PARTS = 16


@dataclass(frozen=True)
class Sum:
    """A weighted sum, kept in parts so that the kinks of different entries do not cancel."""

    parts: Tensor
    rounding: Tensor  # both stay on their device, so that a replay does not wait for a GPU

    @classmethod
    def of(cls, weights: Tensor, values: Tensor, unmoved: Tensor | None = None) -> Sum:
        """With `unmoved` it sums the changes, which the garbage in an empty buffer cannot drown."""
        if values.numel() > NUMBERS_AT_ONCE:
            sums = [cls.of(*blocks) for blocks in in_blocks(weights, values)]
            parts, roundings = torch.stack([s.parts for s in sums]), torch.stack([s.rounding for s in sums])
            return cls(parts.sum(0), roundings.norm())
        eps = torch.finfo(values.dtype).eps
        values, weights = as_real(values.detach()), as_real(weights).to(values.device)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        sizes = terms = _products(weights, values)
        if unmoved is not None and values.numel():
            change = (values - as_real(unmoved)).nan_to_num_(0.0, 0.0, 0.0)
            moving = values.abs().where(change != 0, 0.0).max()
            terms = _products(weights, change)
            sizes = _products(weights, values * ((values.abs() <= MANY * moving) | ~change.any()))
        whole = len(terms) // _PARTS * _PARTS
        parts = terms[:whole].view(_PARTS, whole // _PARTS).sum(1, dtype=torch.float64)
        parts[: len(terms) - whole] += terms[whole:]
        return cls(parts, eps * sizes.norm())

    @classmethod
    def total(cls, sums: Iterable[Sum]) -> Sum:
        """Adds them up, on the host."""
        parts, rounding = torch.zeros(_PARTS, dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for each in sums:
            parts, rounding = parts + each.parts.cpu(), rounding + each.rounding.cpu()
        return cls(parts, rounding)

    def __neg__(self) -> Sum:
        return Sum(-self.parts, self.rounding)


def _products(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values).nan_to_num_(0.0, 0.0, 0.0).flatten()  # an infinite mask has no weight


@dataclass(frozen=True)
class Slope:
    value: float
    bar: float
    spread: float  # the size that the value would have if its parts did not cancel by chance


def slope_of(samples: Sequence[Sum], step: float) -> Slope:
    """Returns the derivative at 0 of what has these values at OFFSETS."""
    change = change_per_step(lambda halves: samples[2 + halves].parts - samples[2].parts)
    slopes = 2 * change.value / step
    bar = (2 * float(change.roughness.sum()) + FEW_ULPS * float(samples[-1].rounding)) / step
    return Slope(float(slopes.sum()), bar if math.isfinite(bar) else math.inf, float(slopes.norm()))
