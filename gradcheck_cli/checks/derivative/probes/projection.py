"""Checks a Jacobian that is too large to form, through u . (J v) for random signed u and v.

The forward gives J v, output by output, with a roughness that bounds each one's error. The backward gives
u . J. A disagreement is halved down to one entry, which then gets the same close look as any other.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.proof import CloseLook
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.formats import FLOAT32, FLOAT64
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest, signed
from gradcheck_cli.tolerances import BEYOND_ROUNDING, FEW, MANY, NEARLY_ALL, NEGLIGIBLE, noise_bound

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
        """Returns the roughness of u . value. Random signs make the errors add in quadrature."""
        return float((u * self.roughness).nan_to_num_(0.0).norm())


@dataclass(frozen=True)
class Direction:
    step: float  # relative to each coordinate's unit
    displacement: Tensor
    change: Change
    weights: Tensor


def _halve(gap_over: Callable[[int, int], float], size: int, difference: float) -> int:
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


class ProjectedCheck:
    def __init__(self, pair: GradientAndTruth, index: int, seed: int) -> None:
        self.pair, self.index, self.seed = pair, index, seed
        self.own, self.truth = pair.own.vector_op, pair.truth.vector_op
        self.block = self.own.inputs[index]

    def _change(self, displacement: Tensor, start: int = 0) -> Change:
        """Measures J d, for a displacement of the block's coordinates from `start` on."""
        span = slice(self.block.start + start, self.block.start + start + len(displacement))
        x = self.truth.x.clone()

        def at(multiple: int) -> Tensor:
            x[span] = torch.add(self.truth.x[span], displacement, alpha=multiple)
            return self.truth.values(x).sub_(self.truth.y)

        ahead, behind = at(1), at(-1)
        odd, even = ahead - behind, ahead.add_(behind)
        ahead, behind = at(2), at(-2)
        far_odd, far_even = ahead - behind, ahead.add_(behind)
        third = far_odd.sub_(odd, alpha=2)
        fourth = far_even.sub_(even, alpha=2**2)
        value = odd.sub_(third, alpha=1 / _THIRD_DIFFERENCE).div_(2)
        roughness = torch.maximum(third.abs_(), fourth.abs_().div_(2)).div_(2)
        return Change(value.nan_to_num_(0.0, 0.0, 0.0), roughness.nan_to_num_(math.inf, math.inf))

    def _smoothest(self, steps: Sequence[float], among: Tensor) -> Direction:
        """Returns a random direction, at the step at which these outputs are smoothest."""
        truth, span = self.truth, self.block.span
        direction = signed(truth.x[span], hash((self.seed, self.index, 0))).mul_(truth.unit[span])
        best: tuple[float, Direction] | None = None
        for step in steps:
            moved = (truth.x[span] + step * direction).to(truth.inputs[self.index].real_dtype)
            displacement = (moved.double() - truth.x[span]).nan_to_num_(0.0)  # an infinite input stays
            change = self._change(displacement)
            weights = change.weights(among)
            signal = float((weights * change.value).norm())
            blur = change.noise(weights) / signal if signal else math.inf
            if best is None or blur < best[0]:
                best = blur, Direction(step, displacement, change, weights)
            if blur < self.pair.tolerance / MANY:
                break
        assert best is not None
        return best[1]

    def _find_coordinate(self, displacement: Tensor, u: Tensor, terms: Tensor, difference: float) -> int:
        def gap_over(low: int, high: int) -> float:
            return float(u @ self._change(displacement[low:high], low).value - terms[low:high].sum())

        return _halve(gap_over, len(displacement), difference)

    def _find_output(self, coordinate: int, column: Tensor, u: Tensor) -> int:
        def gap_over(low: int, high: int) -> float:
            part = torch.zeros_like(u)
            part[low:high] = u[low:high]
            return float(part @ column) - float(self.own.gradient(self.own.x, part)[coordinate])

        return _halve(gap_over, len(u), gap_over(0, len(u)))

    def _pin_down(self, displacement: Tensor, u: Tensor, element: int, scale: float) -> Discrepancy:
        coordinate, step = self.block.start + element, displacement[element : element + 1]
        column = (self._change(step, element).value / step).nan_to_num(0.0, 0.0, 0.0)
        output = self._find_output(coordinate, column, u)
        where = torch.tensor([coordinate], device=u.device)
        slopes = self.pair.climb(where, scale, slice(output, output + 1))
        look = CloseLook(self.pair, coordinate, output, scale)
        return look.examine(float(slopes.value), float(slopes.bar), float(slopes.step))[0]

    def _project(self, direction: Direction, scale: float) -> InputReading:
        displacement, change = direction.displacement, direction.change
        u = signed(self.truth.y, hash((self.seed, self.index, 1))).mul_(direction.weights)
        gradient = self.own.gradient(self.own.x, u)[self.block.span]
        terms = gradient * displacement
        difference = float(u @ change.value - terms.sum())
        rounding = self.pair.arithmetic.format
        bar = noise_bound(change.noise(u) / _ROUGHNESS_PER_SIGMA) + rounding.typical_loss * float(
            terms.norm()
        )
        bar += self.pair.underflow * float(displacement.norm())
        # A step that moves no output shows no roughness either.
        bar += float((u * spacing(self.truth.y, self.truth.outputs)).norm()) * (not bool(change.value.any()))
        if abs(difference) > bar:
            # A few outputs can all be smooth by chance. Measuring their noise is slow, so it waits till now.
            bar = max(bar, noise_bound(float((u * self.pair.sigma).norm())))
        step = float(displacement.abs().mean()) or math.inf
        size = max(float(terms.norm()), float((u * change.value).norm()))
        hidden = abs(difference) + bar
        discrepancy = None
        if scale and abs(difference) > bar + self.pair.tolerance * min(scale, largest(gradient)) * step / FEW:
            element = self._find_coordinate(displacement, u, terms, difference)
            discrepancy = self._pin_down(displacement, u, element, scale)
            if not discrepancy.exceeds(self.pair.max_error):
                # Halving loses an error that is spread thinly, which shows best in the largest entry.
                discrepancy = self._pin_down(displacement, u, int(gradient.abs().argmax()), scale)
            discrepancy = replace(discrepancy, pattern=None) if bool(change.value.any()) else discrepancy
        zero = not scale or not size or (hidden > BEYOND_ROUNDING * size and self.pair.vanishing[self.index])
        return InputReading(
            self.own.slots[self.index].place,
            scale,
            hidden / (step * math.sqrt(self.block.size) if zero else size),
            zero,
            single_entry=None if zero else FEW * hidden / (scale * step),
            discrepancy=discrepancy,
            doubts=int(not zero and abs(difference) > 2 * bar + FEW * self.pair.tolerance * size),
        )

    def _scale(self, direction: Direction) -> float:
        """Estimates the largest entry, as the smaller of the largest sums over rows and over columns."""
        change, step = direction.change, float(direction.displacement.abs().mean()) or math.inf
        smooth = (direction.weights > NEGLIGIBLE) | (MANY * change.roughness < change.value.abs())
        gradient = self.own.gradient(self.own.x, signed(self.truth.y, self.seed))[self.block.span]
        return min(filter(None, (largest(gradient), largest(change.value * smooth) / step)), default=0.0)

    def read(self) -> InputReading:
        steps = _STEPS.get(self.truth.format, _STEPS_FOR_16_BITS)[: 1 if self.pair.short_steps else None]
        direction = self._smoothest(steps, torch.ones_like(self.truth.y, dtype=torch.bool))
        scale = self._scale(direction)
        reading = self._project(direction, scale)
        step, rough = direction.step, direction.weights < 1 / FEW
        del direction
        if not bool(rough.any()) or reading.conviction(self.pair.max_error):
            return reading
        # The outputs that were weighed down may be the steepest, or a loss, so they get a turn of their own.
        second = self._project(self._smoothest((step / FEW**2, step), rough), scale)
        return second if second.conviction(self.pair.max_error) else reading


def read_projections(pair: GradientAndTruth, seed: int) -> list[InputReading]:
    readings = []
    for index, block in enumerate(pair.own.vector_op.inputs):
        if block.size:
            readings.append(ProjectedCheck(pair, index, seed).read())
            if readings[-1].conviction(pair.max_error):
                break
    return readings
