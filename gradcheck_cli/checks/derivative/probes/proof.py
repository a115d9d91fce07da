"""Proves that one suspect entry of the Jacobian is wrong, or finds the innocent reason why it looked so.

A finite difference can be fooled by curvature and by kinks. The fundamental theorem of calculus cannot: as
one input element moves along a line, a right backward must integrate to the change in the forward. The "gap"
is the forward's mean slope on such a line minus the backward's. A gap must then also survive the backward's
own rounding, which shows at points all around.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern
from gradcheck_cli.checks.derivative.probes.entry import Estimate, JacobianEntry
from gradcheck_cli.checks.derivative.probes.lost_digits import is_lost_to_rounding
from gradcheck_cli.numerics.line import LEAST_REACH, SHORTER, Array, Line, SlopeGap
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
_MANY_STAIRS = 32  # one for each of a line's samples
_STAIR_SAMPLES = 64


def _distance_outside(value: float, others: Array) -> float:
    """Returns how far a value lies outside the range of some others."""
    return distance_from_range(value, float(others.min()), float(others.max()))


class EntryProof:
    """An attempt to prove one entry wrong, which a finite-difference `estimate` has made suspect."""

    def __init__(self, entry: JacobianEntry, scale: float, estimate: Estimate) -> None:
        """`scale` is the size of the entries around this one, which its error is relative to."""
        self.entry, self.scale, self.estimate = entry, scale, estimate
        self.setup, self.op = entry.setup, entry.setup.op
        self.line = Line(self.op, entry.coordinate, entry.output, self.setup.oracle)
        self.analytic, self.allowed = entry.analytic, self.setup.allowed(scale)
        self.difference = abs(estimate.value - self.analytic)
        self.sigma = self.setup.sigma_at(entry.output)
        self.ulp = self.op.spacing_at(entry.coordinate)
        self.longest = float(self.op.longest_step(entry.coordinate, short_steps=self.setup.short_steps))
        self.is_explained = True  # `run` clears this if it finds neither a proof nor an innocent reason

    @property
    def is_residue(self) -> bool:
        """Whether the entry should be zero, and is off only by what a solver may leave behind."""
        slope, bar, _ = self.estimate
        is_off = self.difference > self.allowed
        return is_off and self.setup.is_residue(self.analytic, slope, bar, self.entry.unit)

    def run(self) -> Discrepancy | None:
        """Returns the entry's error, if more of it is proven than is allowed."""
        if self.is_residue:
            return None
        (gap, is_flat), noise, is_kink = self._gap_on_a_line(), 2 * self.estimate.bar, False
        if gap.least <= self.allowed < self.difference - noise:  # off at the point, yet right along the line
            isolated, is_kink = self._error_at_the_point_alone(gap)
            if isolated > self.allowed:
                return self._if_a_defect(isolated, self.setup.arithmetic.format, None, is_flat=is_flat)
            if self.difference > NOISE_MARGIN * noise:
                gap = self._gap_on_shorter_lines() or gap
        # A line in a narrow dtype is long, and may cross jumps that the estimate's short steps do not.
        proven = min(gap.least, self.difference + noise)
        if proven <= self.allowed:
            self.is_explained = is_kink or gap.most <= self.difference / 2
            return None
        rounding = self.setup.format_to_allow_for(proven, self.scale)
        proven = min(proven, self._beyond_backward_rounding(gap, rounding))
        if proven <= self.allowed or self._backward_is_a_staircase(proven):
            return None
        return self._if_a_defect(proven, rounding, gap, is_flat=is_flat)

    def _if_a_defect(
        self, proven: float, rounding: Format, gap: SlopeGap | None, *, is_flat: bool
    ) -> Discrepancy | None:
        """Describes a proven error, or returns None if `rounding` or a saturated function excuses it.

        `gap` is from the line that proved it, or None if the backward is wrong at this exact point only.
        """
        entry, (slope, bar, step) = self.entry, self.estimate
        # A line's slope is a mean. The estimate is reported in its place where it is finer and differs.
        if gap and not bar < gap.bar < abs(self.analytic + gap.value - slope):
            slope, bar = self.analytic + gap.value, gap.bar
        found = Discrepancy(
            place=self.op.place(entry.coordinate),
            value=self.line.origin,
            coordinate=entry.coordinate,
            output=entry.output,
            analytic=self.analytic,
            slope=slope,
            bar=bar,
            scale=self.scale,
            proven=proven / self.scale,
            format=rounding,
            step=step,
            isolated=gap is None,
        )
        if not found.exceeds(self.setup.request.max_error) or entry.is_saturated(self.estimate.value, proven):
            return None
        read = itemgetter(entry.coordinate)
        if is_lost_to_rounding(self.setup, entry.output, read, self.analytic, slope, bar):
            return None
        has_no_slope = is_flat and abs(slope) <= bar + self.allowed
        return replace(found, pattern=ErrorPattern("flat")) if has_no_slope else found

    def _gap_on_a_line(self) -> tuple[SlopeGap, bool]:
        """Returns the forward's slope minus the backward's on a line, and whether the forward is flat there.

        A longer line has a narrower error bar, so it grows while it is open whether the gap is allowed.
        """
        reach = max(STEP_RATIO * self.estimate.step, LEAST_REACH * self.ulp)
        samples = self.line.sample(reach)
        gap, is_flat = self.setup.gap_along(samples, self.sigma), samples.flatness > _FLAT
        if gap.least > self.allowed and (longer := self._gap_across_stairs(gap, reach, is_flat=is_flat)):
            (gap, reach), is_flat = longer, False
        for _ in range(_WIDENINGS):
            is_settled = gap.least > max(2 * self.allowed, gap.bar) or gap.most < self.allowed
            if is_settled or reach > self.longest:
                break
            reach *= STEP_RATIO
            wider = self.setup.gap_along(self.line.sample(reach), max(gap.sigma, self.sigma))
            if wider.bar >= gap.bar or abs(wider.value - gap.value) > gap.bar + wider.bar:
                break  # it is no more precise, or has run into something else
            gap = wider
        return gap, is_flat

    def _gap_across_stairs(
        self, gap: SlopeGap, reach: float, *, is_flat: bool
    ) -> tuple[SlopeGap, float] | None:
        """Returns the gap on a longer line, and that line's reach, if this `gap` is due to rounding.

        In (x + 1e6) - 1e6 the forward is a staircase, whose stairs are the spacing of floats near 1e6. A line
        that stays on one stair shows no slope, and so a false gap. One that climbs many shows the true slope.
        """
        arithmetic, error, longer = self.setup.arithmetic, abs(gap.value), reach
        rounding = FLOAT64 if self.setup.wider and arithmetic.how == "declared" else arithmetic.format
        stair = rounding.eps * max(abs(self.line.origin), arithmetic.peak)  # the highest that rounding makes
        while longer < self.longest and (is_flat or error * longer < _MANY_STAIRS * stair):
            longer = min(SHORTER[0] * longer, self.longest)
            wide = self.setup.gap_along(self.line.sample(longer), self.sigma)
            if wide.sigma > stair and longer > SHORTER[0] * _MANY_STAIRS * stair:
                break  # higher stairs are the op's own doing, as in a quantiser
            # Where the slope curves away a real error fades too, so the backward must stay straight.
            is_gone = wide.most < error / 2 and wide.ripple < error
            # The long line's noise must be enough to account for the short one's gap.
            if noise_bound(wide.sigma) > error * reach and (is_flat or is_gone):
                return wide, longer
        return None

    def _gap_on_shorter_lines(self) -> SlopeGap | None:
        """Returns a gap that only a much shorter line shows, as that of a wrong series near zero would be."""
        for times in SHORTER:
            samples = self.line.sample(self.estimate.step / times)
            gap = samples.gap_on_both_sides(self.sigma)
            if gap.least > self.allowed and not samples.flatness:
                return gap
        return None

    def _neighbours(self, distance: Tensor) -> Iterator[Tensor]:
        """Yields random inputs all around the op's own, each element about this far off."""
        for seed in range(OTHER_DRAW, OTHER_DRAW + _NEIGHBOURS):
            yield self.op.round(random_signed(self.op.x, seed).mul_(distance).add_(self.op.x))

    def _error_at_the_point_alone(self, gap: SlopeGap) -> tuple[float, bool]:
        """Returns the proven error of a backward that is wrong at one exact value, and if that is a kink.

        It calls the backward a few ulps away. Around a kink those values disagree with each other. Around a
        faulty special case, such as a mask for x == 0, they all agree with the true slope.
        """
        (slope, bar, _), rounding = self.estimate, self.setup.arithmetic.format
        error, values, variation, first = self.difference - bar, [], 0.0, None
        for x in self._neighbours(FEW_ULPS * LARGEST_SIGNED * rounding.eps * self.op.unit):
            gradient = self.op.gradient_of(self.entry.output, x)
            first = gradient if first is None else first
            values.append(float(gradient[self.entry.coordinate]))
            variation = max(variation, largest(gradient - first))
        around = np.array(values)
        is_smooth = bool(np.isfinite(around).all()) and NOISE_MARGIN * variation < error
        is_right_around = is_smooth and _distance_outside(slope, around) <= 2 * bar + self.allowed
        # In fewer bits than float64, cancellation can leave one point with an unlucky rounding.
        is_gross = rounding == FLOAT64 or error > BEYOND_ROUNDING * self.scale
        proven = min(error, _distance_outside(self.analytic, around)) if is_right_around and is_gross else 0.0
        return proven, not is_smooth or gap.ripple > error / 2

    def _beyond_backward_rounding(self, gap: SlopeGap, rounding: Format) -> float:
        """Returns how much of the gap remains at inputs an ulp away, where the backward rounds anew.

        An error of rounding changes from one such neighbour to the next, and a wrong formula's stays.
        """
        entry, values, slopes = self.entry, [], []
        # The move is relative, so that it keeps zeros where they are.
        for x in self._neighbours(LARGEST_SIGNED * rounding.eps * self.op.x.abs().nan_to_num(posinf=0.0)):
            values.append(float(self.op.gradient_of(entry.output, x)[entry.coordinate]))
            slopes.append(entry.slope_at(x, self.estimate.step) if self.setup.wider else math.nan)
        finite = np.array([self.analytic, *filter(math.isfinite, values)])
        beyond_range = max(0.0, _distance_outside(self.analytic + gap.value, finite) - gap.bar)
        # A float64 forward gives each neighbour its own slope, so that the backward's rounding averages out.
        errors = np.subtract(values, slopes)
        mean, scatter = abs(float(errors.mean())), float(errors.std())
        if not mean > error_bar(scatter):
            return beyond_range  # a mean within the scatter may be the bias of rounding itself
        return max(beyond_range, mean - noise_bound(scatter) / math.sqrt(_NEIGHBOURS))

    def _backward_is_a_staircase(self, error: float) -> bool:
        """Whether the backward moves in jumps as large as `error`, since it is built on a rounded output.

        Sigmoid's y * (1 - y) does so near y = 1. This walks to each side until the backward's value changes,
        and asks whether that change is a jump, which the true slope does not follow.
        """
        output = abs(float(self.op.y[self.entry.output]))
        highest = FEW_ULPS * self.setup.arithmetic.format.eps * max(output, 1.0)  # that rounding makes
        for side in (1, -1) if self.setup.wider and error < highest else ():
            before = 0.0
            for offset in side * np.geomspace(self.ulp, max(self.ulp, self.longest), _STAIR_SAMPLES):
                if jump := abs(self.line.slope(offset) - self.analytic):
                    step = abs(offset - before) + 2 * self.ulp
                    ahead = self.line.central(step, offset + side * step)
                    true_change = abs(ahead - self.line.central(step, before - side * step))
                    if error / 2 <= jump <= highest and true_change < NEARLY_ALL * jump:
                        return True
                    break
                before = offset
        return False
