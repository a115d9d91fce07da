"""Checks sums of Jacobian entries, by shifting and scaling whole inputs.

Two faults show in no single entry. At a tie each element sits on a kink, but tied elements that move
together stay tied, so their shares of the gradient must add up to the slope. And many entries may each be off
by less than their noise. Any way of breaking ties that autograd's own rules can give passes this.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Direction, Discrepancy, ErrorPattern, InputResult
from gradcheck_cli.checks.derivative.probes.details import with_details
from gradcheck_cli.checks.derivative.probes.directions import (
    Move,
    best_move,
    find_disagreeing_output,
    steps_to_try,
    vector_of,
)
from gradcheck_cli.checks.derivative.probes.entry import shrunk_inputs
from gradcheck_cli.checks.derivative.probes.lost_digits import is_lost_to_rounding
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import LEAST_REACH, SHORTER, SlopeGap, sample_along
from gradcheck_cli.numerics.slopes import STEP_RATIO
from gradcheck_cli.ops.tensors import OTHER_DRAW, largest, random_signed
from gradcheck_cli.rounding.tolerances import FEW_ULPS, noise_bound


def check_sums(setup: GradientSetup, results: list[InputResult]) -> list[InputResult]:
    """Returns the results, with the first sum that is proven wrong as the error of its input.

    Failing that, a sum that disagrees but cannot be told from jumps in the forward puts its input in doubt.
    """
    doubted = None
    for found in filter(None, _disagreeing_sums(setup, results)):
        if found.exceeds(setup.request.max_error):
            error = with_details(setup, found)
            return [replace(r, error=error) if r.place.name == error.place.name else r for r in results]
        if not found.proven:
            doubted = doubted or found.place.name
    return [replace(result, in_doubt=True) if result.place.name == doubted else result for result in results]


def _disagreeing_sums(setup: GradientSetup, results: list[InputResult]) -> Iterator[Discrepancy | None]:
    """Moves each input alone, and then all together, since a tie may lie between two. None is a match."""
    op = setup.op
    largest_entries = {result.place.name: result.largest_entry for result in results}
    names = [slot.name for slot, block in zip(op.slots, op.inputs, strict=True) if block.size > 1]
    groups = [(name,) for name in names] + ([tuple(largest_entries)] if len(results) > 1 else [])
    u = random_signed(op.y, hash((setup.request.point.seed, OTHER_DRAW)))
    gradient = op.gradient(u)
    for group in groups:
        for direction in (Direction("shift", group), Direction("scale", group)):
            yield SumCheck(setup, direction).run(u, gradient, max(largest_entries[name] for name in group))
    for name in names if setup.arithmetic.format.is_narrow else ():
        yield SumCheck(setup, Direction("scale", (name,), all_outputs=True)).run_as_for_a_norm()


class SumCheck:
    """Compares the backward with the forward along the line x + t * `vector`, on which whole inputs move."""

    def __init__(self, setup: GradientSetup, direction: Direction) -> None:
        self.setup, self.op, self.direction = setup, setup.op, direction
        self.vector, self.length = vector_of(self.op, direction), 1.0
        if direction.kind == "shift" and self.vector.any():
            # Steps are relative, so a shift is measured in units of the inputs' size.
            self.length = float(self.op.unit.where(self.vector != 0, torch.inf).min())
            self.vector *= self.length

    def run(self, u: Tensor, gradient: Tensor, largest_entry: float) -> Discrepancy | None:
        """Compares a random sum of all outputs, and if that disagrees, tries to prove the worst one wrong.

        `gradient` is the backward's for the cotangent u. `largest_entry` is that of the inputs that move.
        """
        setup, op, vector = self.setup, self.op, self.vector
        if not vector.any():
            return None
        move = best_move(setup, vector, 0, steps_to_try(setup), least_slope=float((gradient * vector).norm()))
        change, u = move.change, u * move.weights
        terms = (gradient if move.weights.min() == 1 else op.gradient(u)) * move.d
        allowed = noise_bound(change.sigma(u)) + setup.tolerance * float(terms.norm())
        if not abs(float(u @ change.value - terms.sum())) > allowed:
            return None
        output = find_disagreeing_output(op, change.value, u, lambda gradient: gradient @ move.d)
        return self._prove(move, output, self._size_of_terms(output) or largest_entry * largest(vector))

    def _prove(self, move: Move, output: int, scale: float) -> Discrepancy | None:
        """Returns the error in one output's slope along the line, if it is more than `scale` allows.

        The backward must integrate to the forward there. If a gap may as well be due to many small jumps in
        the forward, it is returned with nothing `proven`.
        """
        setup, op, vector = self.setup, self.op, self.vector
        gradient, alone = op.gradient_of(output), op.one_hot(output)
        difference = abs(float(move.change.value[output] - gradient @ move.d))
        seen = (difference - noise_bound(move.change.sigma(alone))) / move.step
        # A sum that cancels, as for a bias before a norm, keeps the rounding of the output's other terms.
        allowed = max(setup.tolerance * scale, setup.rounding_of_terms(gradient)) + self._underflow
        if not scale or not seen > allowed:
            return None
        reach = max(STEP_RATIO * move.step, LEAST_REACH * op.format.eps)
        gap = setup.gap_along(sample_along(op, setup.oracle, vector, alone, reach), setup.sigma_at(output))
        proven, analytic = min(gap.least, seen), float(gradient @ vector)
        if proven <= allowed or setup.is_residue(analytic, analytic + gap.value, gap.bar):
            return None
        if is_lost_to_rounding(setup, output, vector.dot, analytic, analytic + gap.value, gap.bar):
            return None

        # Off the ties, a backward that only shares them out wrongly is right.
        nudge = FEW_ULPS * op.format.typical_error * op.unit * random_signed(op.x, OTHER_DRAW)
        by_untying = op.gradient_of(output, op.round(op.x + nudge)) - gradient
        is_tie = abs(float(by_untying @ vector) - gap.value) < abs(gap.value) / 2
        is_real = is_tie or self._shows_on_shorter_lines(output, reach, proven)
        if is_real is False:
            return None
        return replace(
            self._discrepancy(by_untying if is_tie else gradient, output, analytic, gap, scale, move.step),
            proven=proven / scale if is_real or _forward_stays_level(analytic, gap) else 0.0,
            format=setup.format_to_allow_for(proven, scale),
            pattern=ErrorPattern("tie" if is_tie else "thin"),
        )

    def run_as_for_a_norm(self) -> Discrepancy | None:
        """Checks that the backward gives zero along the line, if the outputs stay as they are on it.

        A normalisation's do when its input is scaled. The absolute values of all outputs are summed: in 16
        bits only that averages out enough rounding to show a mean over the wrong number of elements.
        """
        setup, op, oracle, vector = self.setup, self.op, self.setup.oracle, self.vector
        u, reach = op.y.sign(), steps_to_try(setup)[-1]
        gradient = op.gradient(u)
        terms = gradient * vector
        analytic, scale = float(terms.sum()), max(float(terms.norm(1)), float(op.y.norm(1)))
        allowed = setup.tolerance * scale + self._underflow
        change = oracle.values(oracle.round(op.x + reach * vector)) - oracle.y
        if not abs(analytic) > allowed or not abs(float(u @ change)) < reach * abs(analytic) / 2:
            return None
        gap = sample_along(op, oracle, vector, u, reach).gap_on_both_sides(float((u * setup.sigma).norm()))
        if gap.least <= allowed or not _forward_stays_level(analytic, gap):
            return None
        return self._discrepancy(gradient, int(op.y.abs().argmax()), analytic, gap, scale, reach)

    @property
    def _underflow(self) -> float:
        """The most that underflow in each entry can add to their sum."""
        return self.setup.underflow * float(self.vector.norm(1))

    def _discrepancy(
        self, gradient: Tensor, output: int, analytic: float, gap: SlopeGap, scale: float, step: float
    ) -> Discrepancy:
        """Describes a wrong sum, at the element for which `gradient` adds most to it."""
        coordinate = int((gradient * self.vector).abs().nan_to_num(0.0).argmax())
        return Discrepancy(
            place=self.op.place(coordinate),
            value=float(self.op.x[coordinate]),
            coordinate=coordinate,
            output=output,
            analytic=analytic / self.length,
            slope=(analytic + gap.value) / self.length,
            bar=gap.bar / self.length,
            scale=scale / self.length,
            proven=gap.least / scale,
            format=self.setup.arithmetic.format,
            step=step * self.length,
            direction=self.direction,
            pattern=ErrorPattern("thin"),
        )

    def _size_of_terms(self, output: int) -> float:
        """Returns the sum of the absolute terms in one output's slope along the line.

        A saturated function's terms are tiny but carry the rounding of larger ones, so scaled inputs are
        tried too, and the largest sum is returned.
        """
        op = self.op
        points = [(op.x, 1.0), *(() if self.setup.short_steps else (*shrunk_inputs(op), (2 * op.x, 1.0)))]
        terms = (weight * op.gradient_of(output, op.round(x)) * self.vector for x, weight in points)
        return max(float(each.abs().nansum().nan_to_num(posinf=0.0)) for each in terms)

    def _shows_on_shorter_lines(self, output: int, reach: float, error: float) -> bool | None:
        """Whether shorter lines show the error too, or None if the dtype is too coarse to tell.

        Many small jumps in the forward look like a slope from afar, and vanish up close.
        """
        setup, op = self.setup, self.op
        reaches = [reach / times for times in SHORTER if reach / times >= LEAST_REACH * op.format.eps]
        lines = (sample_along(op, setup.oracle, self.vector, op.one_hot(output), each) for each in reaches)
        gaps = [line.gap_on_both_sides(float(setup.oracle.y_spacing[output])) for line in lines]
        if any(gap.most < error / 2 for gap in gaps):
            return False
        if setup.wider or any(gap.least > error / 2 for gap in gaps):
            return True
        return False if gaps and not op.format.is_narrow else None


def _forward_stays_level(analytic: float, gap: SlopeGap) -> bool:
    """Whether the forward's slope is under half the backward's. Jumps in the forward cannot explain that."""
    return abs(analytic + gap.value) < abs(analytic) / 2
