"""Checks a Jacobian J that is too large to form, through u . J d for a random cotangent u and move d.

The forward gives J d by finite differences, with an error bound for each output. The backward gives u . J. A
disagreement is bisected down to one entry, which then goes to `proof.py` as any other does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern, InputResult
from gradcheck_cli.checks.derivative.probes.details import with_details
from gradcheck_cli.checks.derivative.probes.directions import (
    Move,
    best_move,
    bisect_sum,
    find_disagreeing_output,
    output_change,
    steps_to_try,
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

_MOVE_DRAW, _COTANGENT_DRAW = range(2)  # so that the two get different random numbers
_SMALL_GRADIENT = 0.01  # of the largest; such elements drown in a projection, and get one of their own
_TURNS_FOR_SMALL = 2  # each checks the elements too small to show in the one before
_ROUGH = 1 / 4  # an output whose weight is below this gets a projection of its own
_SHORTER_FOR_ROUGH = 16  # times the step that suits the other outputs
_CLEAR_CHANGE = 50  # times its error bound; such a change is a slope, even at an output that is weighed down


def check_projections(
    setup: GradientSetup, suspects: Sequence[Suspect] = (), only: Collection[str] | None = None
) -> list[InputResult]:
    """Returns a result for each non-empty input, or `only` those named.

    `suspects` are entries at which a gradcheck failed.
    """
    return [
        _check_input(setup, index, suspects)
        for index, (slot, block) in enumerate(zip(setup.op.slots, setup.op.inputs, strict=True))
        if block.size and (only is None or slot.name in only)
    ]


def _check_input(setup: GradientSetup, index: int, suspects: Sequence[Suspect]) -> InputResult:
    """Checks a random projection of one input, and then what could drown in that projection's noise.

    That is a single wrong entry, if the user's gradcheck points to one, and elements with small gradients.
    """
    check = ProjectedCheck(setup, index)
    result = check.run(with_resolution=setup.request.with_resolution)
    error, size = result.error, result.largest_entry
    for suspect in suspects:
        if not error and size > 0 and setup.op.input_of(suspect.coordinate) == index:
            slopes = setup.slopes(torch.tensor([suspect.coordinate], device=setup.op.device), size).value[0]
            error = check.proof_at(suspect.coordinate, suspect.output, slopes, size).run()
    for _ in range(_TURNS_FOR_SMALL):
        if error or not (smaller := check.of_small_gradients()):
            break
        check, error = smaller, smaller.run().error
    return replace(result, error=error and with_details(setup, error))


def _mean_step(d: Tensor) -> float:
    """Returns the mean distance that the moving elements cover, or infinity if none moves."""
    return float(d.norm(1)) / max(1, int(d.count_nonzero())) or math.inf


class ProjectedCheck:
    """The check of one input, or of those of its elements that the mask `moving` marks."""

    def __init__(self, setup: GradientSetup, index: int, moving: Tensor | None = None) -> None:
        self.setup, self.index, self.moving = setup, index, moving
        self.op, self.oracle, self.seed = setup.op, setup.oracle, setup.request.point.seed
        self.block = self.op.inputs[index]

    def run(self, *, with_resolution: bool = False) -> InputResult:
        """Checks one projection, and a second for any outputs that the first weighed down as too noisy."""
        move = self._random_move(steps_to_try(self.setup))
        if self.moving is not None and (moved := move.change.value != 0).any():
            # The other outputs may be huge, and their rounding would drown these. They come second.
            move.weights.mul_(moved)
        largest_entry = self._largest_entry(move)
        result = Projection(self, move, largest_entry).judge(with_resolution=with_resolution)
        step, rough = move.step, move.weights < _ROUGH
        del move
        if result.error or not bool(rough.any()):
            return result
        # They may be the steepest outputs, or a loss.
        move = self._random_move((step / _SHORTER_FOR_ROUGH, step), rough)
        return replace(result, error=Projection(self, move, largest_entry).judge().error)

    def of_small_gradients(self) -> ProjectedCheck | None:
        """Returns a check of the elements whose gradients the largest ones drown, if there are many."""
        sizes = self._random_gradient.abs().mul_(self.oracle.unit[self.block.span])
        small, nonzero = sizes < _SMALL_GRADIENT * largest(sizes), sizes > 0
        if (small & nonzero).count_nonzero() <= (1 - NEARLY_ALL) * nonzero.count_nonzero():
            return None
        return ProjectedCheck(self.setup, self.index, self._masked(small))

    def _masked(self, values: Tensor) -> Tensor:
        """Returns these values with zeros for the elements that this check leaves out."""
        return values if self.moving is None else values * self.moving

    def gradient(self, u: Tensor) -> Tensor:
        """Returns the backward's gradient of the checked elements, and zero for the input's others."""
        return self._masked(self.op.gradient(u)[self.block.span])

    @functools.cached_property
    def _random_gradient(self) -> Tensor:
        """The gradient for a random cotangent, which shows how large each element's entries are."""
        return self.gradient(random_signed(self.oracle.y, self.seed))

    def _random_move(self, steps: Sequence[float], among: Tensor | None = None) -> Move:
        """Returns a random move of the checked elements, at the step that suits all or these outputs best."""
        unit = self.oracle.unit[self.block.span]
        direction = self._masked(random_signed(unit, hash((self.seed, self.index, _MOVE_DRAW))).mul_(unit))
        return best_move(self.setup, direction, self.block.start, steps, among)

    def _largest_entry(self, move: Move) -> float:
        """Estimates the input's largest Jacobian entry from the backward, and from the outputs' change.

        Each gives sums of entries, which may be far larger than one. So the smaller estimate is taken.
        """
        change = move.change
        is_smooth = (move.weights > NEGLIGIBLE) | (_CLEAR_CHANGE * change.roughness < change.value.abs())
        from_outputs = largest(change.value * is_smooth) / _mean_step(move.d)
        return min(filter(None, (largest(self._random_gradient), from_outputs)), default=0.0)

    def proof_at(self, coordinate: int, output: int, slopes: Tensor, largest_entry: float) -> EntryProof:
        """Prepares the proof of one entry. `slopes` holds every output's slope in its input element."""
        entry = JacobianEntry(self.setup, coordinate, output)
        row_and_column = min(largest(entry.gradient[self.block.span]), largest(slopes))
        scale = entry.scale(max(row_and_column, abs(entry.analytic)), largest_entry) or largest_entry
        return EntryProof(entry, scale, entry.estimate(scale))


class Projection:
    """One value of u . J d, as finite differences give it and as the backward does."""

    def __init__(self, check: ProjectedCheck, move: Move, largest_entry: float) -> None:
        """Draws the cotangent u, and measures the two values' difference and its error bar."""
        self.check, self.setup, self.move, self.largest_entry = check, check.setup, move, largest_entry
        setup, change = check.setup, move.change
        self.mean_step = _mean_step(move.d)
        self.u = u = random_signed(setup.oracle.y, hash((check.seed, check.index, _COTANGENT_DRAW)))
        u.mul_(move.weights)
        self.gradient = check.gradient(u)
        terms = self.gradient * move.d
        self.predicted, size_of_terms = float(terms.sum()), float(terms.norm())
        self.difference = float(u @ change.value) - self.predicted
        self.magnitude = max(size_of_terms, float((u * change.value).norm()))  # divides a relative error
        # The error bar covers the finite differences, and the backward's rounding and underflow.
        self.bar = noise_bound(change.sigma(u)) + setup.arithmetic.format.typical_error * size_of_terms
        self.bar += setup.underflow * float(move.d.norm())
        if not change.value.any():  # the change may be lost in the outputs' last bit
            self.bar += float((u * setup.oracle.y_spacing).norm())
        # One entry that is off by the tolerance adds about this much to the difference. A smaller gradient
        # than `largest_entry` lowers it, and so does the margin, so that such an entry is still traced.
        one_entry = min(largest_entry, largest(self.gradient)) * self.mean_step
        self.allowed = setup.tolerance * one_entry / LIMIT_MARGIN

    def judge(self, *, with_resolution: bool = False) -> InputResult:
        """Traces a difference beyond the error bar to a proof, or says what error the projection may hide."""
        setup, index, proof, error = self.setup, self.check.index, None, None
        if not setup.has_many_outputs:  # for many, a proof is quicker than measuring their noise
            self._allow_for_measured_noise()
        if self.largest_entry and abs(self.difference) > self.bar + self.allowed:
            proof = self._proof_at_worst_entry()
            error = proof.run()
        if not error:
            self._allow_for_measured_noise()
        elif self.move.change.value.any():  # one flat entry does not make a flat forward
            error = replace(error, pattern=ErrorPattern("other"))

        hidden, resolution = abs(self.difference) + self.bar, None
        is_zero = (
            not (self.largest_entry and self.magnitude)
            or (hidden > BEYOND_ROUNDING * self.magnitude and setup.is_only_rounding[index])
            or bool(proof and proof.is_residue and setup.is_all_residue(index, self.largest_entry))
        )
        place = setup.op.slots[index].place
        if is_zero:
            largest_slope = hidden / (self.mean_step * math.sqrt(self.check.block.size))
            return InputResult(place, self.largest_entry, largest_slope, is_zero=True, error=error)
        if with_resolution and not error:
            error, resolution = self._check_clearest_entry(hidden)
        return InputResult(
            place,
            self.largest_entry,
            hidden / self.magnitude,
            resolution=resolution,
            error=error,
            in_doubt=abs(self.difference) > 2 * self.bar + LIMIT_MARGIN * setup.tolerance * self.magnitude,
            single_entry=NOISE_MARGIN * hidden / (self.largest_entry * self.mean_step),
        )

    def _allow_for_measured_noise(self) -> None:
        """If the difference exceeds the error bar, raises the bar to the outputs' measured rounding noise.

        The bar comes from five forward calls, which can look smooth by chance. The first read of
        `setup.sigma` makes two hundred.
        """
        if abs(self.difference) > self.bar:
            self.bar = max(self.bar, noise_bound(float((self.u * self.setup.sigma).norm())))

    def _proof_at_worst_entry(self) -> EntryProof:
        """Bisects the difference down to one input element, and then to one output."""
        d, start = self.move.d, self.check.block.start

        def difference_over(low: int, high: int) -> float:
            change = output_change(self.setup.oracle, d[low:high], start + low, self.u)
            return float(change.value - self.gradient[low:high] @ d[low:high])

        element = bisect_sum(difference_over, len(d), self.difference)
        coordinate, slopes = start + element, self._slopes_in(element)
        output = find_disagreeing_output(
            self.setup.op, slopes, self.u, itemgetter(coordinate), int(slopes.abs().argmax())
        )
        return self.check.proof_at(coordinate, output, slopes, self.largest_entry)

    def _slopes_in(self, element: int) -> Tensor:
        """Returns every output's slope in one input element, which takes its own part of the move."""
        step = self.move.d[element : element + 1]
        change = output_change(self.setup.oracle, step, self.check.block.start + element)
        return change.value.div_(step).nan_to_num_(0.0, 0.0, 0.0)

    def _check_clearest_entry(self, hidden: float) -> tuple[Discrepancy | None, float | None]:
        """Returns `check_clearest_entry`'s result for a large entry of the element with the largest gradient.

        An error that is spread thinly over all entries is lost in bisection, and shows best there. `hidden`
        is the error that this projection could hide.
        """
        setup, element = self.setup, int(self.gradient.abs().argmax())
        coordinate, guess = self.check.block.start + element, int(self._slopes_in(element).abs().argmax())
        # The output that differs most from no change at all has the largest entry.
        output = find_disagreeing_output(
            setup.op, torch.zeros_like(self.u), self.u, itemgetter(coordinate), guess
        )
        uncertainty = hidden / self.magnitude
        if not setup.tolerance * abs(self.predicted) > hidden + self.allowed:
            # A gradient that is just too far off would slip through this projection, so proofs are needed.
            uncertainty = max(uncertainty, NEGLIGIBLE * setup.tolerance)
        return check_clearest_entry(JacobianEntry(setup, coordinate, output), self.largest_entry, uncertainty)
