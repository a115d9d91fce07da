"""Directional differences with error bars. A kink or a jump only widens the bar."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real
from gradcheck_cli.rounding.tolerances import FEW, MANY

OFFSETS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # in steps
_PARTS = 16
_FIRST_DERIVATIVE = torch.tensor([1.0, -8.0, 0.0, 8.0, -1.0], dtype=torch.float64) / 6
# The fourth difference, and the third for a jump with its middle at 0, as that of sign has.
_DIFFERENCES = torch.tensor([[1.0, -4.0, 6.0, -4.0, 1.0], [-1.5, 3.0, 0.0, -3.0, 1.5]], dtype=torch.float64)


@dataclass(frozen=True)
class Sum:
    """A weighted sum, kept in parts so that the kinks of different entries do not cancel."""

    parts: Tensor
    rounding: float

    @classmethod
    def of(cls, weights: Tensor, values: Tensor, unmoved: Tensor | None = None) -> Sum:
        """With `unmoved` it sums the changes, which the garbage in an empty buffer cannot drown."""
        eps = torch.finfo(values.dtype).eps
        values, weights = as_real(values.detach()), as_real(weights).to(values.device)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        sizes = terms = _products(weights, values)
        if unmoved is not None:
            change = (values - as_real(unmoved)).nan_to_num_(0.0, 0.0, 0.0)
            terms = _products(weights, change)
            if bool(change.any()):
                sizes = _products(weights, values * (values.abs() <= MANY * values[change != 0].abs().max()))
        whole = len(terms) // _PARTS * _PARTS
        parts = terms[:whole].view(_PARTS, whole // _PARTS).sum(1, dtype=torch.float64)
        parts[: len(terms) - whole] += terms[whole:]
        return cls(parts.cpu(), eps * float(sizes.norm()))

    @classmethod
    def total(cls, sums: Sequence[Sum]) -> Sum:
        parts = sum((each.parts for each in sums), torch.zeros(_PARTS, dtype=torch.float64))
        return cls(parts, sum(each.rounding for each in sums))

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
    """Returns the derivative at 0 of what has these values at OFFSETS.

    The higher differences are next to nothing for a smooth function. For noise they are several times the
    slope's error, and for a kink at or near 0 they span both one-sided slopes.
    """
    table = torch.stack([sample.parts for sample in samples])
    table = table - table[len(OFFSETS) // 2]
    slopes, roughness = _FIRST_DERIVATIVE @ table / step, (_DIFFERENCES @ table).abs().amax(0).sum()
    bar = (float(roughness) + FEW * samples[-1].rounding) / step
    return Slope(float(slopes.sum()), bar if math.isfinite(bar) else math.inf, float(slopes.norm()))
