"""How every output changes when many inputs move at once, with a roughness that bounds each one's error."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.noise import ROUNDING_SIGMA
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64
from gradcheck_cli.rounding.tolerances import FEW, NEARLY_ALL, NEGLIGIBLE, noise_bound

_ROUGHNESS_PER_SIGMA = 2.5  # by the weights of the differences that give it and the value
_SAMPLE = 2**16  # outputs, from which the typical roughness is read
_STEPS = {FLOAT64: (1e-6, 1e-4, 1e-8, 1e-2), FLOAT32: (1e-3, 1e-2, 1e-4, 0.1)}
_STEPS_FOR_16_BITS = (0.03, 0.1, 0.25)
_THIRD_DIFFERENCE = math.factorial(3)  # over this, it is the cubic term of a first difference


@dataclass(frozen=True)
class Change:
    """J d for a displacement d. An output that is not finite has the value 0 and an infinite roughness."""

    value: Tensor
    roughness: Tensor

    def weights(self, among: Tensor) -> Tensor:
        """Returns weights that keep a kink, or a steep or noisy output, from drowning the others."""
        sample = self.roughness[among]
        sample = sample[:: max(1, len(sample) // _SAMPLE)]
        sample = sample[(sample > 0) & sample.isfinite()].sort().values
        typical = float(sample[int(NEARLY_ALL * (len(sample) - 1))]) if len(sample) else sys.float_info.min
        return (FEW * typical / self.roughness).clamp_(max=1.0).mul_(among)

    def noise(self, u: Tensor) -> float:
        """Returns the deviation of u . value. Random signs make the errors add in quadrature."""
        return float((u * self.roughness).nan_to_num_(0.0).norm()) / _ROUGHNESS_PER_SIGMA


@dataclass(frozen=True)
class Displacement:
    step: float  # relative to each coordinate's unit
    values: Tensor
    change: Change
    weights: Tensor


def halve(gap_over: Callable[[int, int], float], size: int, difference: float) -> int:
    """Returns where a sum's `difference` ends up, if the half with more of it is kept each time."""
    low, high = 0, size
    while high - low > 1:
        middle = (low + high) // 2
        first = gap_over(low, middle)
        if abs(first) >= abs(difference - first):
            high, difference = middle, first
        else:
            low, difference = middle, difference - first
    return low


def steps_for(pair: GradientAndTruth) -> Sequence[float]:
    return _STEPS.get(pair.truth.vector_op.format, _STEPS_FOR_16_BITS)[: 1 if pair.short_steps else None]


def change_over(truth: VectorOp, displacement: Tensor, start: int) -> Change:
    """Measures J d, for a displacement of the coordinates from `start` on."""
    span, x = slice(start, start + len(displacement)), truth.x.clone()

    def at(multiple: int) -> Tensor:
        x[span] = torch.add(truth.x[span], displacement, alpha=multiple)
        return truth.values(x).sub_(truth.y)

    ahead, behind = at(1), at(-1)
    odd, even = ahead - behind, ahead.add_(behind)
    ahead, behind = at(2), at(-2)
    far_odd, far_even = ahead - behind, ahead.add_(behind)
    third = far_odd.sub_(odd, alpha=2)
    fourth = far_even.sub_(even, alpha=2**2)
    value = odd.sub_(third, alpha=1 / _THIRD_DIFFERENCE).div_(2)
    roughness = torch.maximum(third.abs_(), fourth.abs_().div_(2)).div_(2)
    return Change(value.nan_to_num_(0.0, 0.0, 0.0), roughness.nan_to_num_(math.inf, math.inf))


def smoothest(
    pair: GradientAndTruth,
    direction: Tensor,
    start: int,
    steps: Sequence[float],
    among: Tensor,
    slope: float = 0.0,
) -> Displacement:
    """Returns the step along a direction at which these outputs are smoothest.

    That is relative to their change, or to `slope` where the terms of the change may cancel.
    """
    truth, span = pair.truth.vector_op, slice(start, start + len(direction))
    best: tuple[float, Displacement] | None = None
    for step in steps:
        moved = truth.x.clone()
        moved[span] += step * direction
        values = (truth.round(moved)[span] - truth.x[span]).nan_to_num_(0.0)  # an infinite input stays
        del moved
        change = change_over(truth, values, start)
        weights = change.weights(among)
        signal = max(float((weights * change.value).norm()), step * slope)
        # A lone output, such as a loss, can be smoother than its own rounding by chance.
        rounding = ROUNDING_SIGMA * float(spacing(truth.y, truth.outputs).mul_(weights).norm())
        relative_error = max(change.noise(weights), rounding) / signal if signal else math.inf
        if best is None or relative_error < best[0]:
            best = relative_error, Displacement(step, values, change, weights)
        if noise_bound(relative_error) < NEGLIGIBLE * pair.tolerance:
            break
    assert best is not None
    return best[1]


def worst_output(own: VectorOp, change: Tensor, u: Tensor, predict: Callable[[Tensor], float]) -> int:
    """Returns the output at which u . change differs most from what `predict` makes of the gradient."""

    def gap_over(low: int, high: int) -> float:
        part = torch.zeros_like(u)
        part[low:high] = u[low:high]
        return float(part @ change) - predict(own.gradient(own.x, part))

    return halve(gap_over, len(u), gap_over(0, len(u)))
