"""Proves that one suspect entry is wrong, or finds the innocent reason why it looked so.

The proof is a line through the input element, along which the backward must integrate to the forward. What is
left of an error must then survive the backward's own rounding, which shows at points all around.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern
from gradcheck_cli.checks.derivative.probes.entry import EntrySlope, JacobianEntry
from gradcheck_cli.numerics.line import Array, Line, SlopeGap
from gradcheck_cli.numerics.slopes import STEP_RATIO
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, OTHER_DRAW, largest, random_signed
from gradcheck_cli.rounding.formats import FLOAT64, Format
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    FEW_ULPS,
    NEARLY_ALL,
    NOISE_MARGIN,
    distance_from_range,
    error_bar,
    noise_bound,
)

_NEIGHBOURS = 24
_WIDENINGS = 4
_FLAT = 0.8  # the share of a line's steps over which the output stays the same
LEAST_REACH = 8  # spacings of the input, so that a line has distinct points
_SPACINGS_IN_A_WIDE_LINE = 32  # of a sum inside the op: one for each sample
SHORTER = (8, 128, 2048)  # times; each such line lies between two samples of the one before
_STAIR_SAMPLES = 64


class ProofResult(NamedTuple):
    discrepancy: Discrepancy  # its `proven` is the error that nothing innocent explains
    explained: bool  # a kink, rounding or a residue accounts for the disagreement


def _distance_outside(value: float, others: Array) -> float:
    """Returns how far a value lies outside the range of some others."""
    return distance_from_range(value, float(others.min()), float(others.max()))


class EntryProof:
    def __init__(self, entry: JacobianEntry, size: float) -> None:
        """`size` is that of the entries around this one."""
        self.entry, self.size = entry, size
        self.setup, self.op = entry.setup, entry.setup.op
        self.line = Line(self.op, entry.coordinate, entry.output, self.setup.oracle)
        self.analytic, self.allowed = entry.analytic, self.setup.allowed(size)
        self.sigma = self.setup.sigma_at(entry.output)
        self.ulp = self.op.spacing_at(entry.coordinate)
        self.longest = float(self.op.longest_step(entry.coordinate, short_steps=self.setup.short_steps))

    def prove(self, estimate: EntrySlope) -> ProofResult:
        """Returns how much of the difference between the backward and this estimate is a real error."""
        (slope, bar, step), setup, entry = estimate, self.setup, self.entry
        gap, flat = self._gap_on_a_line(step)
        error, rounding = abs(slope - self.analytic), setup.arithmetic.format
        proven, explained = 0.0, False
        if gap.least <= self.allowed < error - 2 * bar:  # it is off at the point, and right along the line
            rounding = setup.format_behind(error - bar, self.size)
            proven, explained = self._error_at_the_point_alone(estimate, gap, rounding)
            if not proven and error > NOISE_MARGIN * 2 * bar:
                gap = self._gap_on_shorter_lines(step) or gap
        if not (isolated := bool(proven)):
            # A line in a narrow dtype is long, and may cross jumps that the estimate's short steps do not.
            proven = min(gap.least, error + 2 * bar)
            slope, bar = self.analytic + gap.value, gap.bar
            if proven > self.allowed:
                rounding = setup.format_behind(proven, self.size)
                proven = min(proven, self._beyond_backward_rounding(gap, rounding, step))
                explained = proven <= self.allowed or self._backward_is_a_staircase(proven)
            proven = 0.0 if explained or proven <= setup.underflow else proven
        residue = abs(slope - self.analytic) > self.allowed and setup.is_residue(
            self.analytic, slope, bar, entry.unit
        )
        if residue or (proven > self.allowed and entry.is_saturated(estimate.value, proven)):
            proven, explained = 0.0, True
        if proven > self.allowed and estimate.bar < bar < abs(slope - estimate.value):
            slope, bar = estimate.value, estimate.bar  # a long line's gap is a mean, and not the one here
        discrepancy = Discrepancy(
            self.op.place(entry.coordinate),
            self.line.origin,
            entry.coordinate,
            entry.output,
            self.analytic,
            slope,
            bar,
            self.size,
            proven / self.size,
            rounding,
            setup.wider,
            step=step,
            isolated=isolated,
            residue=residue,
            pattern=ErrorPattern("flat") if flat and abs(slope) <= bar + self.allowed else None,
        )
        return ProofResult(discrepancy, explained)

    def _gap_on_a_line(self, step: float) -> tuple[SlopeGap, bool]:
        """Returns the gap between slope and backward, and whether the forward is flat there.

        The line grows for as long as noise leaves it open whether the gap is allowed.
        """
        reach = max(STEP_RATIO * step, LEAST_REACH * self.ulp)
        samples = self.line.sample(reach)
        gap, flat = self.setup.gap_along(samples, self.sigma), samples.flatness > _FLAT
        if gap.least > self.allowed and (longer := self._gap_across_stairs(gap, reach, flat=flat)):
            (gap, reach), flat = longer, False
        for _ in range(_WIDENINGS):
            if gap.least > max(2 * self.allowed, gap.bar) or gap.most < self.allowed or reach > self.longest:
                break
            reach *= STEP_RATIO
            wider = self.setup.gap_along(self.line.sample(reach), max(gap.sigma, self.sigma))
            if wider.bar >= gap.bar or abs(wider.value - gap.value) > gap.bar + wider.bar:
                break
            gap = wider
        return gap, flat

    def _gap_across_stairs(self, gap: SlopeGap, reach: float, *, flat: bool) -> tuple[SlopeGap, float] | None:
        """Returns the gap on a longer line, and its reach, if rounding kept the forward from moving on this.

        A small term that is added to a large one has no slope until the step passes the sum's spacing.
        """
        arithmetic, error, longer = self.setup.arithmetic, abs(gap.value), reach
        rounding = FLOAT64 if self.setup.wider and arithmetic.how == "declared" else arithmetic.format
        stair = rounding.eps * max(abs(self.line.origin), arithmetic.peak)
        many_stairs = _SPACINGS_IN_A_WIDE_LINE * stair
        while longer < self.longest and (flat or error * longer < many_stairs):
            longer = min(SHORTER[0] * longer, self.longest)
            wide = self.setup.gap_along(self.line.sample(longer), self.sigma)
            if wide.sigma > stair and longer > SHORTER[0] * many_stairs:
                break  # stairs higher than the arithmetic's own are the op's doing, as in a quantiser
            # Where the slope curves away, a real error fades too.
            gone = wide.most < error / 2 and wide.ripple < error
            if noise_bound(wide.sigma) > error * reach and (flat or gone):
                return wide, longer
        return None

    def _gap_on_shorter_lines(self, step: float) -> SlopeGap | None:
        """Looks for an error that is confined to a narrow branch of the op, such as a series near zero."""
        for times in SHORTER:
            samples = self.line.sample(step / times)
            gap = samples.gap_on_both_sides(self.sigma)
            if gap.least > self.allowed and not samples.flatness:
                return gap
        return None

    def _neighbours(self, distance: Tensor) -> Iterator[Tensor]:
        """Yields random inputs all around the op's own, each element about this far off."""
        for seed in range(OTHER_DRAW, OTHER_DRAW + _NEIGHBOURS):
            yield self.op.round(random_signed(self.op.x, seed).mul_(distance).add_(self.op.x))

    def _error_at_the_point_alone(
        self, estimate: EntrySlope, gap: SlopeGap, rounding: Format
    ) -> tuple[float, bool]:
        """Returns the proven error of a backward that is wrong at one exact value, and if that is a kink.

        Around a kink the backward's values disagree with each other. Around a faulty special case, such as a
        mask for x == 0, they all agree with the slope.
        """
        error = abs(estimate.value - self.analytic) - estimate.bar
        values, variation, first = [], 0.0, None
        for x in self._neighbours(FEW_ULPS * LARGEST_SIGNED * rounding.eps * self.op.unit):
            row = self.op.gradient_of(self.entry.output, x)
            first = row if first is None else first
            values.append(float(row[self.entry.coordinate]))
            variation = max(variation, largest(row - first))
        around = np.array(values)
        smooth = bool(np.isfinite(around).all()) and NOISE_MARGIN * variation < error
        alone = smooth and _distance_outside(estimate.value, around) <= 2 * estimate.bar + self.allowed
        # Cancellation can leave one point with an unlucky rounding.
        gross = rounding == FLOAT64 or error > BEYOND_ROUNDING * self.size
        proven = min(error, _distance_outside(self.analytic, around)) if alone and gross else 0.0
        return proven, not smooth or (gap.ripple > error / 2 and not proven)

    def _beyond_backward_rounding(self, gap: SlopeGap, rounding: Format, step: float) -> float:
        """Returns how much of the gap remains when the inputs move just enough to round the backward anew."""
        entry, values, slopes = self.entry, [], []
        # Relative, so that it changes the rounding but keeps zeros where they are.
        for x in self._neighbours(LARGEST_SIGNED * rounding.eps * self.op.x.abs().nan_to_num(posinf=0.0)):
            values.append(float(self.op.gradient_of(entry.output, x)[entry.coordinate]))
            slopes.append(entry.slope_at(x, step) if self.setup.wider else math.nan)
        finite = np.array([self.analytic, *filter(math.isfinite, values)])
        beyond_range = max(0.0, _distance_outside(self.analytic + gap.value, finite) - gap.bar)
        # A float64 oracle gives each neighbour its own slope, so that the backward's rounding averages out.
        errors = np.subtract(values, slopes)
        mean, scatter = abs(float(errors.mean())), float(errors.std())
        if not mean > error_bar(scatter):
            return beyond_range  # a mean within the scatter may be the bias of rounding itself
        return max(beyond_range, mean - noise_bound(scatter) / math.sqrt(_NEIGHBOURS))

    def _backward_is_a_staircase(self, error: float) -> bool:
        """Whether the backward is built on a rounded output, like y * (1 - y), in stairs as high as `error`.

        It walks to each side until the backward's value changes, and asks if the true slope changed as much.
        """
        output = abs(float(self.op.y[self.entry.output]))
        highest = FEW_ULPS * self.setup.arithmetic.format.eps * max(output, 1.0)
        for side in (1, -1) if self.setup.wider and error < highest else ():
            before = 0.0
            for offset in side * np.geomspace(self.ulp, max(self.ulp, self.longest), _STAIR_SAMPLES):
                if rise := abs(self.line.slope(offset) - self.analytic):
                    step = abs(offset - before) + 2 * self.ulp
                    ahead = self.line.central(step, offset + side * step)
                    true_rise = abs(ahead - self.line.central(step, before - side * step))
                    if error / 2 <= rise <= highest and true_rise < NEARLY_ALL * rise:
                        return True
                    break
                before = offset
        return False
