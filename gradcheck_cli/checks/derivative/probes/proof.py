"""The close look that one suspect entry must survive before it counts against the op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern
from gradcheck_cli.checks.derivative.probes.surroundings import is_saturation
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.ladder import RUNG_RATIO, longest_step
from gradcheck_cli.numerics.line import Drift, Line, Samples, central_slope
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, OTHER_DRAW, largest, signed
from gradcheck_cli.rounding.formats import FLOAT64, Format
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    FEW,
    NEARLY_ALL,
    NEGLIGIBLE,
    distance_from_range,
    error_bar,
    noise_bound,
)

_NEIGHBOURS = 24
_WIDENINGS = 4
_MOSTLY_FLAT, _FLAT = 0.5, 0.8  # shares of a line's steps over which the output stays the same
LEAST_REACH = 8  # spacings of the input, so that a line has distinct points
_SPACINGS_IN_A_WIDE_LINE = 32  # of a sum inside the op: one for each sample
SHORTER = (8, 128, 2048)  # lines, each of which lies between two samples of the one before
_STAIR_SAMPLES = 64


def shared_drift(samples: Samples, sigma: float) -> Drift:
    """Returns the drift that both sides of the point share. A jump lies on one side only."""
    left, right = samples.where(samples.t < 0).drift(sigma), samples.where(samples.t > 0).drift(sigma)
    if math.isinf(left.bar) or math.isinf(right.bar):
        return min(left, right, key=lambda side: side.bar)  # the other side is outside the domain
    ripple = max(left.ripple, right.ripple)
    if left.value * right.value <= 0:
        bar = min(abs(side.value) + side.bar for side in (left, right))
        return Drift(0.0, bar, max(left.sigma, right.sigma), ripple)
    return replace(
        min(left, right, key=lambda side: (side.proven, abs(side.value) + side.bar)), ripple=ripple
    )


def noisy_drift(pair: GradientAndTruth, samples: Samples, sigma: float) -> Drift:
    """Returns the shared drift, allowing for steps in the forward that are longer than the line."""
    if pair.witness is None and samples.flatness > _MOSTLY_FLAT:
        # A small output may be what is left of a sum near 1, as in log(1 + tiny).
        sigma = max(sigma, pair.arithmetic.format.eps * NEGLIGIBLE)
    return shared_drift(samples, sigma)


def _neighbours(vector_op: VectorOp, distance: torch.Tensor) -> Iterator[Tensor]:
    for seed in range(OTHER_DRAW, OTHER_DRAW + _NEIGHBOURS):
        yield vector_op.round(vector_op.x + signed(vector_op.x, seed) * distance)


def _neighbouring_rows(
    vector_op: VectorOp, coordinate: int, output: int, distance: torch.Tensor
) -> tuple[np.ndarray, float]:
    """Returns the entry at points all around x, and the most that any entry of its row varies among them."""
    u, entries, variation, first = vector_op.one_hot(output), [], 0.0, None
    for point in _neighbours(vector_op, distance):
        row = vector_op.gradient(point, u)
        first = row if first is None else first
        entries.append(float(row[coordinate]))
        variation = max(variation, largest(row - first))
    return np.array(entries), variation


def _outside(value: float, entries: np.ndarray) -> float:
    return distance_from_range(value, float(entries.min()), float(entries.max()))


class CloseLook:
    def __init__(self, pair: GradientAndTruth, coordinate: int, output: int, scale: float) -> None:
        """`scale` is the size of the entries around this one."""
        self.pair, self.coordinate, self.output, self.scale = pair, coordinate, output, scale
        self.own = pair.own.vector_op
        self.line = Line(self.own, pair.truth.vector_op, coordinate, output)
        self.sigma = float(pair.sigma[output])
        self.longest = float(longest_step(self.own, short_steps=pair.short_steps)[coordinate])
        self.analytic = self.line.value_and_slope(0.0)[1]

    def _drift_over(self, samples: Samples, sigma: float = 0.0) -> Drift:
        return noisy_drift(self.pair, samples, max(sigma, self.sigma))

    def _beyond_stairs(self, drift: Drift, reach: float, *, flat: bool) -> tuple[Drift, float] | None:
        """Returns the drift on a longer line, and its reach, if this one lay on one stair of the forward.

        A small term that is added to a large one has no slope until the step passes the sum's spacing.
        """
        arithmetic, error, wider = self.pair.arithmetic, abs(drift.value), reach
        rounding = FLOAT64 if self.pair.witness and arithmetic.how == "declared" else arithmetic.format
        quantum = rounding.eps * max(abs(self.line.origin), arithmetic.peak)
        several = _SPACINGS_IN_A_WIDE_LINE * quantum
        while wider < self.longest and (flat or error * wider < several):
            wider = min(SHORTER[0] * wider, self.longest)
            wide = self._drift_over(self.line.sample(wider))
            if wide.sigma > quantum and wider > SHORTER[0] * several:
                break  # stairs higher than the arithmetic's own are the op's doing, as in a quantiser
            # Where the slope curves away, a real error fades too.
            gone = abs(wide.value) + wide.bar < error / 2 and wide.ripple < error
            if noise_bound(wide.sigma) > error * reach and (flat or gone):
                return wide, wider
        return None

    def measure_drift(self, step: float) -> tuple[Drift, bool]:
        """Returns the drift, widening the line while noise leaves it open, and whether it is flat."""
        allowed = self.pair.allowed(self.scale)
        ulp = float(spacing(self.own.x, self.own.inputs)[self.coordinate])
        reach = max(RUNG_RATIO * step, LEAST_REACH * ulp)
        samples = self.line.sample(reach)
        drift, flat = self._drift_over(samples), samples.flatness > _FLAT
        if drift.proven > allowed and (beyond := self._beyond_stairs(drift, reach, flat=flat)):
            (drift, reach), flat = beyond, False
        for _ in range(_WIDENINGS):
            decided = drift.proven > max(2 * allowed, drift.bar) or abs(drift.value) + drift.bar < allowed
            if decided or reach > self.longest:
                break
            reach *= RUNG_RATIO
            wider = self._drift_over(self.line.sample(reach), drift.sigma)
            if wider.bar >= drift.bar or abs(wider.value - drift.value) > drift.bar + wider.bar:
                break
            drift = wider
        return drift, flat

    def _rounding_format(self, error: float) -> Format:
        small = error < BEYOND_ROUNDING * self.scale
        return self.pair.backward_format if small else self.pair.arithmetic.format

    def _drift_close_by(self, step: float) -> Drift | None:
        """Seeks a drift on shorter lines, for a fault in a narrow branch such as a series near zero."""
        for times in SHORTER:
            samples = self.line.sample(step / times)
            drift = shared_drift(samples, self.sigma)
            if drift.proven > self.pair.allowed(self.scale) and not samples.flatness:
                return drift
        return None

    def _is_a_stair(self, error: float) -> bool:
        """Whether the backward is built on a rounded output, like y * (1 - y), and so moves only in steps."""
        if self.pair.witness is None:
            return False
        rounding = FEW * self.pair.arithmetic.format.eps * max(abs(float(self.own.y[self.output])), 1.0)
        ulp = float(spacing(self.own.x, self.own.inputs)[self.coordinate])
        for sign in (1, -1) if error < rounding else ():
            before = 0.0
            for offset in sign * np.geomspace(ulp, max(ulp, self.longest), _STAIR_SAMPLES):
                if rise := abs(self.line.value_and_slope(offset)[1] - self.analytic):
                    step = abs(offset - before) + 2 * ulp
                    true_rise = abs(
                        self.line.central(step, offset + sign * step)
                        - self.line.central(step, before - sign * step)
                    )
                    if error / 2 <= rise <= rounding and true_rise < NEARLY_ALL * rise:
                        return True
                    break
                before = offset
        return False

    def _judge_point(self, slope: float, bar: float, drift: Drift, rounding: Format) -> tuple[float, bool]:
        """Returns how much is proven of an error that the line lacks, and whether the point is a kink."""
        error = abs(slope - self.analytic) - bar
        entries, variation = _neighbouring_rows(
            self.own, self.coordinate, self.output, FEW * LARGEST_SIGNED * rounding.eps * self.own.unit
        )
        # A true kink's neighbours disagree with each other. Here all must agree with the slope.
        settled = bool(np.isfinite(entries).all()) and variation < error / FEW
        alone = settled and _outside(slope, entries) <= 2 * bar + self.pair.allowed(self.scale)
        # Cancellation can leave one point with an unlucky rounding.
        gross = rounding == FLOAT64 or error > BEYOND_ROUNDING * self.scale
        proven = min(error, _outside(self.analytic, entries)) if alone and gross else 0.0
        return proven, not settled or (drift.ripple > error / 2 and not proven)

    def _steady_error(self, drift: Drift, rounding: Format, step: float) -> float:
        """Returns how much of the drift the backward's rounding at one point does not explain."""
        # Relative, so that it changes the rounding but keeps zeros where they are.
        distance = LARGEST_SIGNED * rounding.eps * self.own.x.abs().nan_to_num(posinf=0.0)
        entries, _ = _neighbouring_rows(self.own, self.coordinate, self.output, distance)
        finite = np.append(entries[np.isfinite(entries)], self.analytic)
        beyond_range = max(0.0, _outside(self.analytic + drift.value, finite) - drift.bar)
        if self.pair.witness is None:
            return beyond_range
        # A witness gives each neighbour its own slope, so that the backward's rounding averages out.
        truth, points = self.pair.truth.vector_op, _neighbours(self.own, distance)
        errors = entries - [central_slope(truth, x, self.coordinate, self.output, step) for x in points]
        mean, scatter = abs(float(errors.mean())), float(errors.std())
        if not mean > error_bar(scatter):
            return beyond_range  # a mean within the scatter may be the bias of rounding itself
        return max(beyond_range, mean - noise_bound(scatter) / math.sqrt(_NEIGHBOURS))

    def examine(self, slope: float, bar: float, step: float) -> tuple[Discrepancy, bool]:
        """Returns what is proven of the ladder's `slope` and `bar`, and whether the point is a kink."""
        (drift, flat), true_slope = self.measure_drift(step), slope
        allowed, rounding = self.pair.allowed(self.scale), self.pair.arithmetic.format
        isolated = drift.proven <= allowed < abs(slope - self.analytic) - 2 * bar
        proven, kinked = 0.0, False
        if isolated:
            rounding = self._rounding_format(abs(slope - self.analytic) - bar)
            proven, kinked = self._judge_point(slope, bar, drift, rounding)
            isolated = bool(proven)
            if not proven and abs(self.analytic - slope) > FEW * 2 * bar:
                drift = self._drift_close_by(step) or drift
        if not isolated:
            # A line in a narrow dtype is long, and may cross jumps that the ladder's short steps do not.
            proven = min(drift.proven, abs(slope - self.analytic) + 2 * bar)
            slope, bar = self.analytic + drift.value, drift.bar
            if proven > allowed:
                rounding = self._rounding_format(proven)
                proven = min(proven, self._steady_error(drift, rounding, step))
                kinked = proven <= allowed or self._is_a_stair(proven)
            proven = 0.0 if kinked or proven <= self.pair.underflow else proven
        if proven > allowed and is_saturation(self.pair, self.coordinate, self.output, true_slope, proven):
            proven, kinked = 0.0, True
        unit = float(self.own.unit[self.coordinate])
        residue = abs(slope - self.analytic) > allowed and self.pair.is_residue(
            self.analytic * unit, slope * unit, bar * unit
        )
        if residue:
            proven, kinked = 0.0, True
        discrepancy = Discrepancy(
            self.own.place(self.coordinate),
            self.line.origin,
            self.coordinate,
            self.output,
            self.analytic,
            slope,
            bar,
            self.scale,
            proven / self.scale,
            rounding,
            self.pair.witness,
            step=step,
            isolated=isolated,
            residue=residue,
            pattern=ErrorPattern("flat") if flat and abs(slope) <= bar + allowed else None,
        )
        return discrepancy, kinked
