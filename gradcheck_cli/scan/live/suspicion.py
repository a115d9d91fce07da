"""A quick finite difference, which says which of an op's calls is worth a proof.

It proves nothing itself, since kinks and noise raise it too.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, signed_like
from gradcheck_cli.scan.live.samples import Sample
from gradcheck_cli.scan.live.stand_ins import respond, used
from gradcheck_cli.scan.live.values import Kept, is_finite, rounding_of
from gradcheck_cli.tolerances import FEW

LEAST_SUSPICION = 1e-3
# Relative: one is clear of float32's rounding, and one crosses few kinks.
_LONG_STEP, _SHORT_STEP = 2.0**-7, 2.0**-12


class _Gap(NamedTuple):
    """Between a finite difference and the gradient, relative to their size."""

    size: float
    rounding: float  # how much of that the outputs' own rounding may be

    @property
    def unexplained(self) -> float:
        return max(0.0, self.size - self.rounding)


def suspicion(sample: Sample) -> float:
    """Returns how far a finite difference for each input lies from the gradient."""
    sample = sample.on_device()
    base, worst = respond(sample), 0.0
    for index, (kept, gradient) in enumerate(zip(sample.checked, base.gradients, strict=True)):
        if not is_finite(gradient):
            return math.inf
        if isinstance(kept, Kept):
            worst = max(worst, _of_input(sample, kept, gradient, base.cotangents, index + 1))
    return worst


def _of_input(sample: Sample, kept: Kept, gradient: Tensor, cotangents: list[Tensor], seed: int) -> float:
    def along(direction: Tensor, step: float) -> _Gap:
        return _gap(sample, kept, gradient, cotangents, direction, step)

    (random,) = signed_like([kept.values], seed)
    gap = along(random, _LONG_STEP)
    if gap.rounding > LEAST_SUSPICION:
        # In a sum such as a loss, random changes cancel and leave little but rounding. Uphill they add up.
        return max(gap.unexplained, along(gradient.sgn(), _LONG_STEP).unexplained)
    return min(gap.size, along(random, _SHORT_STEP).size) if gap.size > LEAST_SUSPICION else gap.size


def _gap(
    sample: Sample, kept: Kept, gradient: Tensor, cotangents: list[Tensor], direction: Tensor, step: float
) -> _Gap:
    values = kept.values
    # In proportion, so that no entry changes its sign or leaves a zero.
    sizes = values.abs().nan_to_num(0.0, 0.0, 0.0) if bool(values.any()) else 1.0
    shift = direction * sizes * max(step, FEW * torch.finfo(values.dtype).eps)
    ends = [values + shift, values - shift]

    def outputs_at(end: Tensor) -> list[Tensor]:
        moved = sample.changed(lambda each: replace(each, values=end) if each is kept else each)
        return [output.detach() for output in used(sample, moved.forward().outputs)]

    highs, lows = map(outputs_at, ends)
    measured = [_terms(u, high - low) for u, high, low in zip(cotangents, highs, lows, strict=True)]
    claimed = _terms(gradient, ends[0] - ends[1])
    total = float(claimed.sum(dtype=torch.float64))
    size = max(abs(total), *(float(terms.norm()) for terms in (claimed, *measured)))
    gap = sum(float(terms.sum(dtype=torch.float64)) for terms in measured) - total
    rounding = sum(
        rounding_of([high.dtype]).typical_loss / FEW * float(_terms(u, high).norm())
        for u, high in zip(cotangents, highs, strict=True)
    )
    return _Gap(abs(gap) / size, rounding / size) if size else _Gap(0.0, 0.0)


def _terms(weights: Tensor, values: Tensor) -> Tensor:
    return (as_real(weights) * as_real(values).nan_to_num(0.0, 0.0, 0.0)).float()
