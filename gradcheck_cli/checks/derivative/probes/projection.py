"""Checks a Jacobian J that is too large to form, through u . (J d) for a random cotangent u and move d.

The forward gives J d by finite differences, with an error bound for each output. The backward gives u . J. A
disagreement is bisected down to one entry, which is then put to the same proof as any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, InputReading
from gradcheck_cli.checks.derivative.probes.directions import (
    Displacement,
    best_displacement,
    bisect_sum,
    output_change,
    steps_to_try,
    worst_output,
)
from gradcheck_cli.checks.derivative.probes.entry import JacobianEntry
from gradcheck_cli.checks.derivative.probes.proof import EntryProof
from gradcheck_cli.checks.derivative.probes.resolution import check_clearest_entry
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.facts import Suspect
from gradcheck_cli.ops.tensors import largest, random_signed
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    LIMIT_MARGIN,
    NEARLY_ALL,
    NEGLIGIBLE,
    NOISE_MARGIN,
    noise_bound,
)

_SMALL_GRADIENT = 0.01  # of the largest; such elements drown in a projection, and get one of their own
_TURNS_FOR_SMALL = 2  # each checks the elements too small to show in the one before
_ROUGH = 1 / 4  # an output whose weight is below this gets a projection of its own
_SHORTER_FOR_ROUGH = 16  # times the step that suits the other outputs
_CLEAR_CHANGE = 50  # times its roughness; such a change is a slope, even at an output that is weighed down


def check_projections(
    setup: GradientSetup, seed: int, suspects: Sequence[Suspect] = ()
) -> list[InputReading]:
    """Returns a reading for each input that has elements. `suspects` are entries at which a trial failed."""
    blocks = enumerate(setup.op.inputs)
    return [_check_input(setup, index, seed, suspects) for index, block in blocks if block.size]


def _check_input(setup: GradientSetup, index: int, seed: int, suspects: Sequence[Suspect]) -> InputReading:
    """Checks a random projection of one input, the entries at which trials failed, and small gradients."""
    check = ProjectedCheck(setup, index, seed)
    reading = check.read(with_resolution=setup.with_resolution)
    # One wrong entry can fail a trial and still drown in a projection's noise.
    for suspect in suspects:
        in_this_input = setup.op.input_of(suspect.coordinate) == index
        if in_this_input and reading.scale > 0 and not reading.proven_error(setup.max_error):
            slopes = setup.slopes(torch.tensor([suspect.coordinate], device=setup.op.device), reading.scale)
            found = check.prove(suspect.coordinate, suspect.output, slopes.value[0], reading.scale)
            reading = replace(reading, discrepancy=found)
    for _ in range(_TURNS_FOR_SMALL):
        if reading.proven_error(setup.max_error) or not (smaller := check.of_small_gradients()):
            break
        check = smaller
        if (of_small := check.read()).proven_error(setup.max_error):
            reading = of_small
    return reading


def _mean_step(displacement: Tensor) -> float:
    """Returns the mean distance that the moving elements cover, or infinity if none moves."""
    return float(displacement.norm(1)) / max(1, int(displacement.count_nonzero())) or math.inf


class ProjectedCheck:
    """The check of one input, or of those of its elements that the mask `moving` marks."""

    def __init__(self, setup: GradientSetup, index: int, seed: int, moving: Tensor | None = None) -> None:
        self.setup, self.index, self.seed, self.moving = setup, index, seed, moving
        self.op, self.oracle = setup.op, setup.oracle
        self.block = self.op.inputs[index]

    def read(self, *, with_resolution: bool = False) -> InputReading:
        """Checks one projection, and a second for any outputs that were too rough for the first."""
        displacement = self._random_displacement(steps_to_try(self.setup))
        scale = self._largest_entry(displacement)
        reading = self._compare(displacement, scale, with_resolution=with_resolution)
        step, rough = displacement.step, displacement.weights < _ROUGH
        del displacement
        if not bool(rough.any()) or reading.proven_error(self.setup.max_error):
            return reading
        # They may be the steepest outputs, or a loss.
        second = self._compare(self._random_displacement((step / _SHORTER_FOR_ROUGH, step), rough), scale)
        return second if second.proven_error(self.setup.max_error) else reading

    def of_small_gradients(self) -> ProjectedCheck | None:
        """Returns a check of the elements whose gradients the largest ones drown, if there are many."""
        sizes = self._random_gradient.abs().mul_(self.oracle.unit[self.block.span])
        small, nonzero = sizes < _SMALL_GRADIENT * largest(sizes), sizes > 0
        if (small & nonzero).count_nonzero() <= (1 - NEARLY_ALL) * nonzero.count_nonzero():
            return None
        return ProjectedCheck(self.setup, self.index, self.seed, self._masked(small))

    def _masked(self, values: Tensor) -> Tensor:
        return values if self.moving is None else values * self.moving

    def _gradient(self, u: Tensor) -> Tensor:
        """Returns the backward's gradient of the checked elements, and zero for the input's others."""
        return self._masked(self.op.gradient(u)[self.block.span])

    @functools.cached_property
    def _random_gradient(self) -> Tensor:
        return self._gradient(random_signed(self.oracle.y, self.seed))

    def _random_displacement(self, steps: Sequence[float], among: Tensor | None = None) -> Displacement:
        """Returns a random move of the checked elements, at the step that suits these outputs best."""
        unit = self.oracle.unit[self.block.span]
        direction = self._masked(random_signed(unit, hash((self.seed, self.index, 0))).mul_(unit))
        return best_displacement(self.setup, direction, self.block.start, steps, among)

    def _largest_entry(self, displacement: Displacement) -> float:
        """Estimates the input's largest entry, as the smaller of the largest row sum and column sum."""
        change = displacement.change
        smooth = (displacement.weights > NEGLIGIBLE) | (_CLEAR_CHANGE * change.roughness < change.value.abs())
        by_output = largest(change.value * smooth) / _mean_step(displacement.values)
        return min(filter(None, (largest(self._random_gradient), by_output)), default=0.0)

    def _compare(self, moved: Displacement, scale: float, *, with_resolution: bool = False) -> InputReading:
        """Holds the backward's u . J d to the forward's, and traces a disagreement to a proof."""
        setup, change, step = self.setup, moved.change, _mean_step(moved.values)
        u = random_signed(self.oracle.y, hash((self.seed, self.index, 1))).mul_(moved.weights)
        gradient = self._gradient(u)
        terms = gradient * moved.values
        predicted, size_of_terms, is_flat = float(terms.sum()), float(terms.norm()), not change.value.any()
        difference = float(u @ change.value) - predicted
        bar = noise_bound(change.sigma(u)) + setup.arithmetic.format.typical_loss * size_of_terms
        bar += setup.underflow * float(moved.values.norm())
        if is_flat:  # a step that moves no output shows no roughness either
            bar += float((u * self.oracle.y_spacing).norm())
        # About what one entry adds if it is off by the tolerance.
        allowed = setup.tolerance * min(scale, largest(gradient)) * step / LIMIT_MARGIN
        size = max(size_of_terms, float((u * change.value).norm()))

        def with_measured_noise(bar: float) -> float:
            """Outputs can be smooth by chance. Measuring their noise is slow, so it waits for a reason."""
            return max(bar, noise_bound(float((u * setup.sigma).norm()))) if abs(difference) > bar else bar

        bar, found = bar if setup.has_many_outputs else with_measured_noise(bar), None
        if scale and abs(difference) > bar + allowed:
            found = self._trace(moved.values, u, gradient, difference, scale)
            found = found if is_flat else replace(found, pattern=None)
        is_proven = found is not None and found.exceeds(setup.max_error)
        bar = bar if is_proven else with_measured_noise(bar)

        hidden = abs(difference) + bar
        zero = not scale or not size or (hidden > BEYOND_ROUNDING * size and setup.vanishes[self.index])
        zero = zero or bool(found and found.residue and setup.is_all_residue(self.index, scale))
        resolution = None
        if with_resolution and not zero and not is_proven:
            # If a gradient that is just too far off would slip through, a proof must stand in.
            caught = setup.tolerance * abs(predicted) > hidden + allowed
            unseen = max(hidden / size, 0.0 if caught else NEGLIGIBLE * setup.tolerance)
            found, resolution = check_clearest_entry(self._clearest_entry(moved, u, gradient), scale, unseen)
        return InputReading(
            self.op.slots[self.index].place,
            scale,
            hidden / (step * math.sqrt(self.block.size) if zero else size),
            zero,
            resolution,
            single_entry=None if zero else NOISE_MARGIN * hidden / (scale * step),
            discrepancy=found,
            doubts=int(not zero and abs(difference) > 2 * bar + LIMIT_MARGIN * setup.tolerance * size),
        )

    def _trace(
        self, move: Tensor, u: Tensor, gradient: Tensor, difference: float, scale: float
    ) -> Discrepancy:
        """Bisects a projection's `difference` down to one entry, and returns what can be proven there."""

        def difference_over(low: int, high: int) -> float:
            change = output_change(self.oracle, move[low:high], self.block.start + low, u)
            return float(change.value - gradient[low:high] @ move[low:high])

        # Bisection loses an error that is spread thinly, which shows best in the largest entry.
        for element in (bisect_sum(difference_over, len(move), difference), int(gradient.abs().argmax())):
            coordinate, column = self.block.start + element, self._column(move, element)
            output = worst_output(self.op, column, u, itemgetter(coordinate), int(column.abs().argmax()))
            if (found := self.prove(coordinate, output, column, scale)).exceeds(self.setup.max_error):
                break
        return found

    def _column(self, move: Tensor, element: int) -> Tensor:
        """Returns every output's slope in one element, which takes its own part of the move."""
        step = move[element : element + 1]
        change = output_change(self.oracle, step, self.block.start + element)
        return change.value.div_(step).nan_to_num_(0.0, 0.0, 0.0)

    def _clearest_entry(self, moved: Displacement, u: Tensor, gradient: Tensor) -> JacobianEntry:
        """Returns the entry to which `_trace` would lead if the gradient were off everywhere."""
        element = int(gradient.abs().argmax())
        coordinate, column = self.block.start + element, self._column(moved.values, element)
        output = worst_output(
            self.op, torch.zeros_like(u), u, itemgetter(coordinate), int(column.abs().argmax())
        )
        return JacobianEntry(self.setup, coordinate, output)

    def prove(self, coordinate: int, output: int, column: Tensor, scale: float) -> Discrepancy:
        """Puts one entry to the proof. `column` holds every output's slope in its input element."""
        entry = JacobianEntry(self.setup, coordinate, output)
        least = max(min(largest(entry.row[self.block.span]), largest(column)), abs(entry.analytic))
        size = entry.size_around(least, scale) or scale
        return EntryProof(entry, size).prove(entry.slope(size)).discrepancy
