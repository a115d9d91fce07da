"""Checks a Jacobian that is too large to form, through u . (J v) for random signed u and v.

The forward gives J v, output by output, with a roughness that bounds each one's error. The backward gives
u . J. A disagreement is halved down to one entry, which then gets the same close look as any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.changes import (
    Displacement,
    change_over,
    halve,
    smoothest,
    steps_for,
    worst_output,
)
from gradcheck_cli.checks.derivative.probes.proof import CloseLook
from gradcheck_cli.checks.derivative.probes.resolution import hold_to_clearest
from gradcheck_cli.checks.derivative.probes.surroundings import size_around
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.checks.facts import Suspect
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.ops.tensors import largest, signed, typical
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, FEW, MANY, NEARLY_ALL, NEGLIGIBLE, noise_bound

_QUIETER_TURNS = 2  # each for elements a hundred times quieter than the last


def _mean_step(displacement: Tensor) -> float:
    return float(displacement.abs().sum()) / max(1, int(displacement.count_nonzero()))


class ProjectedCheck:
    def __init__(self, pair: GradientAndTruth, index: int, seed: int, moving: Tensor | float = 1.0) -> None:
        """`moving` is 1 for the input's elements that are checked, and 0 for the others."""
        self.pair, self.index, self.seed, self.moving = pair, index, seed, moving
        self.own, self.truth = pair.own.vector_op, pair.truth.vector_op
        self.block = self.own.inputs[index]

    def _smoothest(self, steps: Sequence[float], among: Tensor) -> Displacement:
        """Returns a random direction, at the step at which these outputs are smoothest."""
        span = self.block.span
        direction = signed(self.truth.x[span], hash((self.seed, self.index, 0))).mul_(self.truth.unit[span])
        return smoothest(self.pair, direction.mul_(self.moving), self.block.start, steps, among)

    def _find_coordinate(self, displacement: Tensor, u: Tensor, terms: Tensor, difference: float) -> int:
        def gap_over(low: int, high: int) -> float:
            return float(
                u @ change_over(self.truth, displacement[low:high], self.block.start + low).value
                - terms[low:high].sum()
            )

        return halve(gap_over, len(displacement), difference)

    def _pin_down(self, displacement: Tensor, u: Tensor, element: int, scale: float) -> Discrepancy:
        coordinate, step = self.block.start + element, displacement[element : element + 1]
        column = (change_over(self.truth, step, coordinate).value / step).nan_to_num(0.0, 0.0, 0.0)
        output = worst_output(self.own, column, u, lambda gradient: float(gradient[coordinate]))
        return self._look_closely(coordinate, output, column, scale)

    def look_at(self, suspect: Suspect, scale: float) -> Discrepancy:
        column = self.pair.climb(torch.tensor([suspect.coordinate], device=self.own.device), scale).value[0]
        return self._look_closely(suspect.coordinate, suspect.output, column, scale)

    def _look_closely(self, coordinate: int, output: int, column: Tensor, scale: float) -> Discrepancy:
        """`column` holds every output's slope in this coordinate."""
        row = self.own.gradient(self.own.x, self.own.one_hot(output))[self.block.span]
        crossing = max(min(largest(row), largest(column)), abs(float(row[coordinate - self.block.start])))
        size = size_around(self.pair, coordinate, output, crossing, scale) or scale
        slopes = self.pair.climb(
            torch.tensor([coordinate], device=row.device), size, slice(output, output + 1)
        )
        look = CloseLook(self.pair, coordinate, output, size)
        return look.examine(float(slopes.value), float(slopes.bar), float(slopes.step))[0]

    def _hold_to_clearest(
        self, u: Tensor, gradient: Tensor, scale: float, unseen: float
    ) -> tuple[Discrepancy | None, float | None]:
        """Takes the entry that a gradient which is off everywhere would be pinned to."""
        coordinate = self.block.start + int(gradient.abs().argmax())
        output = worst_output(self.own, torch.zeros_like(u), u, lambda gradient: float(gradient[coordinate]))
        return hold_to_clearest(self.pair, coordinate, output, scale, unseen)

    def _project(
        self, direction: Displacement, scale: float, *, with_resolution: bool = False
    ) -> InputReading:
        displacement, change = direction.values, direction.change
        u = signed(self.truth.y, hash((self.seed, self.index, 1))).mul_(direction.weights)
        gradient = self.own.gradient(self.own.x, u)[self.block.span] * self.moving
        terms = gradient * displacement
        claimed = float(terms.sum())
        difference = float(u @ change.value) - claimed
        rounding = self.pair.arithmetic.format
        bar = noise_bound(change.noise(u)) + rounding.typical_loss * float(terms.norm())
        bar += self.pair.underflow * float(displacement.norm())
        # A step that moves no output shows no roughness either.
        bar += float((u * spacing(self.truth.y, self.truth.outputs)).norm()) * (not bool(change.value.any()))
        if abs(difference) > bar:
            # A few outputs can all be smooth by chance. Measuring their noise is slow, so it waits till now.
            bar = max(bar, noise_bound(float((u * self.pair.sigma).norm())))
        step = _mean_step(displacement) or math.inf
        size = max(float(terms.norm()), float((u * change.value).norm()))
        hidden = abs(difference) + bar
        discrepancy = None
        threshold = bar + self.pair.tolerance * min(scale, largest(gradient)) * step / FEW
        if scale and abs(difference) > threshold:
            element = self._find_coordinate(displacement, u, terms, difference)
            discrepancy = self._pin_down(displacement, u, element, scale)
            if not discrepancy.exceeds(self.pair.max_error):
                # Halving loses an error that is spread thinly, which shows best in the largest entry.
                discrepancy = self._pin_down(displacement, u, int(gradient.abs().argmax()), scale)
            discrepancy = replace(discrepancy, pattern=None) if bool(change.value.any()) else discrepancy
        del terms
        zero = not scale or not size or (hidden > BEYOND_ROUNDING * size and self.pair.vanishing[self.index])
        if discrepancy and discrepancy.residue:
            zero = zero or scale * typical(self.own.unit[self.block.span]) <= self.pair.residue
        resolution = None
        if with_resolution and not zero and not (discrepancy and discrepancy.exceeds(self.pair.max_error)):
            # If a gradient that is just too far off would slip through, a close look stands in.
            caught = self.pair.tolerance * abs(claimed) > abs(difference) + threshold
            unseen = max(hidden / size, 0.0 if caught else NEGLIGIBLE * self.pair.tolerance)
            discrepancy, resolution = self._hold_to_clearest(u, gradient, scale, unseen)
        return InputReading(
            self.own.slots[self.index].place,
            scale,
            hidden / (step * math.sqrt(self.block.size) if zero else size),
            zero,
            resolution,
            single_entry=None if zero else FEW * hidden / (scale * step),
            discrepancy=discrepancy,
            doubts=int(not zero and abs(difference) > 2 * bar + FEW * self.pair.tolerance * size),
        )

    def _scale(self, direction: Displacement) -> float:
        """Estimates the largest entry, as the smaller of the largest sums over rows and over columns."""
        change, step = direction.change, _mean_step(direction.values) or math.inf
        smooth = (direction.weights > NEGLIGIBLE) | (MANY * change.roughness < change.value.abs())
        return min(
            filter(None, (largest(self._gradient), largest(change.value * smooth) / step)), default=0.0
        )

    @functools.cached_property
    def _gradient(self) -> Tensor:
        return self.own.gradient(self.own.x, signed(self.truth.y, self.seed))[self.block.span] * self.moving

    def quieter(self) -> ProjectedCheck | None:
        """Returns a check of the elements that the largest gradients drown, if there are many."""
        sizes = self._gradient.abs() * self.truth.unit[self.block.span]
        quiet = MANY * sizes < largest(sizes)
        if (quiet & (sizes > 0)).sum() <= (1 - NEARLY_ALL) * sizes.count_nonzero():
            return None
        return ProjectedCheck(self.pair, self.index, self.seed, quiet * self.moving)

    def read(self, *, with_resolution: bool = False) -> InputReading:
        direction = self._smoothest(steps_for(self.pair), torch.ones_like(self.truth.y, dtype=torch.bool))
        scale = self._scale(direction)
        reading = self._project(direction, scale, with_resolution=with_resolution)
        step, rough = direction.step, direction.weights < 1 / FEW
        del direction
        if not bool(rough.any()) or reading.conviction(self.pair.max_error):
            return reading
        # The outputs that were weighed down may be the steepest, or a loss, so they get a turn of their own.
        second = self._project(self._smoothest((step / FEW**2, step), rough), scale)
        return second if second.conviction(self.pair.max_error) else reading


def _read_input(pair: GradientAndTruth, index: int, seed: int, suspects: Sequence[Suspect]) -> InputReading:
    check = ProjectedCheck(pair, index, seed)
    reading = check.read(with_resolution=pair.with_resolution)
    # One wrong entry can fail a trial and still drown in a projection's noise.
    for suspect in suspects:
        if (
            reading.scale
            and not reading.conviction(pair.max_error)
            and check.own.input_of(suspect.coordinate) == index
        ):
            reading = replace(reading, discrepancy=check.look_at(suspect, reading.scale))
    for _ in range(_QUIETER_TURNS):
        if reading.conviction(pair.max_error) or not (quieter := check.quieter()):
            break
        check, found = quieter, quieter.read()
        reading = found if found.conviction(pair.max_error) else reading
    return reading


def read_projections(
    pair: GradientAndTruth, seed: int, suspects: Sequence[Suspect] = ()
) -> list[InputReading]:
    blocks = enumerate(pair.own.vector_op.inputs)
    return [_read_input(pair, index, seed, suspects) for index, block in blocks if block.size]
