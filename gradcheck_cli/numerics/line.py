"""The forward and the backward, sampled along a line through the inputs.

The invariant: if the backward is right, its integral along any line equals the change in the forward. That
holds across kinks and however the function curves, so a gap between the two that grows steadily is a proof.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.results.model import StepCurve
from gradcheck_cli.rounding.tolerances import noise_bound

Array = NDArray[np.float64]

_POINTS_A_SIDE = 16
# From -1 to 1 through 0, unevenly, so that it cannot keep step with evenly spaced kinks.
_GRID = np.linspace(-1, 1, 2 * _POINTS_A_SIDE + 1)
_GRID += (_GRID % 1 != 0) * np.sin(np.arange(len(_GRID)) ** 2) / (4 * _POINTS_A_SIDE)
LEAST_REACH = 8  # spacings of the input, so that a line has distinct points
SHORTER = (8, 128, 2048)  # times; each such line lies between two samples of the one before
SHARP = 0.3  # of a rise, that a break keeps under bisection; a smooth one keeps an eighth after three
_ENOUGH_HALVINGS = 3
_BISECTIONS = 12
_CURVE_POINTS = 16
_CURVE_FROM, _CURVE_TO, _CURVE_TO_ULPS = 1e-11, 0.1, 50  # relative steps between which any test's own lies
PRECISE_STEP = 1e-6  # near the cube root of float64's rounding, where that and curvature balance


@dataclass(frozen=True)
class SlopeGap:
    """The forward's slope minus the backward's, over a stretch of the line."""

    value: float
    bar: float  # its error bar
    sigma: float  # the noise in the forward's values
    ripple: float = 0.0  # the most that the backward departs from a straight line between two samples

    @property
    def least(self) -> float:
        """The smallest size that its error bar allows."""
        return max(0.0, abs(self.value) - self.bar)

    @property
    def most(self) -> float:
        """The largest size that its error bar allows."""
        return abs(self.value) + self.bar


@dataclass(frozen=True)
class Samples:
    """One output and its gradient, at some points of a line."""

    t: Array  # offsets, ascending
    f: Array  # the output
    a: Array  # the backward's slope

    def where(self, keep: NDArray[np.bool_]) -> Samples:
        return Samples(self.t[keep], self.f[keep], self.a[keep])

    @property
    def flatness(self) -> float:
        """The share of steps over which the output stays the same."""
        return float(np.mean(np.diff(self.f) == 0)) if len(self.t) > 2 else 0.0

    @property
    def areas(self) -> Array:
        """The backward's integral over each step, by the trapezoid rule."""
        return np.diff(self.t) * (self.a[1:] + self.a[:-1]) / 2

    def gap(self, sigma: float) -> SlopeGap:
        """Fits a straight line to the forward less the backward's integral. `sigma` is the least noise."""
        if len(self.t) <= 2:
            return SlopeGap(0.0, np.inf, sigma)
        width = self.t[-1] - self.t[0]
        excess = self.f - self.f[0] - np.concatenate([[0.0], np.cumsum(self.areas)])
        centred = (self.t - self.t.mean()) / width
        rise = float(centred @ excess / (centred @ centred))
        scatter = float(np.std(excess - rise * centred, ddof=2))
        # What the trapezoids can miss where the slope curves, or jumps between two samples.
        steps, rates = np.diff(self.t), np.diff(self.a) / np.diff(self.t)
        misses = np.diff(rates) * steps[:-1] * steps[1:]
        quadrature, ripple = float(np.linalg.norm(misses)), float(np.abs(misses).max() / steps.mean())
        sigma = max(sigma, scatter)
        return SlopeGap(rise / width, (noise_bound(sigma) + quadrature) / width, sigma, ripple)

    def gap_on_both_sides(self, sigma: float) -> SlopeGap:
        """Returns the gap that both sides of the point share. A jump lies on one side only."""
        left, right = self.where(self.t < 0).gap(sigma), self.where(self.t > 0).gap(sigma)
        if math.isinf(left.bar) or math.isinf(right.bar):
            return min(left, right, key=lambda side: side.bar)  # the other side is outside the domain
        ripple = max(left.ripple, right.ripple)
        if left.value * right.value <= 0:
            return SlopeGap(0.0, min(left.most, right.most), max(left.sigma, right.sigma), ripple)
        return replace(min(left, right, key=lambda side: (side.least, side.most)), ripple=ripple)


@dataclass(frozen=True)
class Break:
    """Where on a line a function jumps, and its values on the two sides."""

    offset: float
    before: float
    after: float


def sample_along(op: VectorOp, oracle: VectorOp, direction: Tensor, u: Tensor, reach: float) -> Samples:
    """Samples u . outputs on the line x + t * direction: values from `oracle`, and slopes from `op`."""
    weighed = u.nonzero()[:, 0]

    def value_and_slope(offset: float) -> tuple[Tensor, Tensor]:
        exact = op.x + offset * direction
        point = op.round(exact)
        values, gradient = _values_and_gradient(op, oracle, point, u)
        astray = gradient @ (point - exact).nan_to_num_(0.0)  # rounding takes the point a little off the line
        return values[weighed] @ u[weighed] - astray, gradient @ direction

    return _sample(value_and_slope, reach * _GRID)


def _values_and_gradient(op: VectorOp, oracle: VectorOp, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    values, gradient = op.values_and_gradient(x, u)
    return values if oracle is op else oracle.values(x), gradient


def _sample(value_and_slope: Callable[[float], tuple[Tensor, Tensor]], offsets: Array) -> Samples:
    """Returns the samples that are finite. They are fetched together, since each fetch waits for a GPU."""
    pairs = [torch.stack(value_and_slope(offset)) for offset in offsets.tolist()]
    values, slopes = torch.stack(pairs, 1).cpu().numpy()
    return Samples(offsets, values, slopes).where(np.isfinite(values) & np.isfinite(slopes))


class Line:
    """One output as a function of one input element. Offsets are from that element's own value."""

    def __init__(self, op: VectorOp, coordinate: int, output: int, oracle: VectorOp | None = None) -> None:
        """Slopes come from `op`'s backward, and values from `oracle`'s forward if there is one."""
        self._op, self._oracle = op, oracle or op
        self._coordinate, self._output = coordinate, output
        self._cotangent = op.one_hot(output)
        self.origin = float(op.x[coordinate])

    def _representable(self, *offsets: float) -> Array:
        """Returns the nearest offsets at which the input's dtype has a number."""
        points = torch.from_numpy(np.add(offsets, self.origin))
        rounded: Array = points.to(self._op.block_of(self._coordinate).real_dtype).double().numpy()
        return rounded - self.origin

    def _point(self, offset: float) -> Tensor:
        point = self._op.x.clone()
        point[self._coordinate] = float(self.origin + offset)
        return point

    def _value_and_slope(self, offset: float) -> tuple[Tensor, Tensor]:
        values, gradient = _values_and_gradient(self._op, self._oracle, self._point(offset), self._cotangent)
        return values[self._output], gradient[self._coordinate]

    def value(self, offset: float) -> float:
        return float(self._oracle.values(self._point(offset))[self._output])

    def slope(self, offset: float = 0.0) -> float:
        """Returns the backward's entry there."""
        return float(self._op.gradient(self._cotangent, self._point(offset))[self._coordinate])

    def sample(self, reach: float) -> Samples:
        """Samples the forward and the backward at some thirty offsets, up to `reach` on each side."""
        return _sample(self._value_and_slope, np.unique(self._representable(*reach * _GRID)))

    def central(self, step: float, at: float = 0.0) -> float:
        """Returns the central difference around an offset."""
        below, above = self._representable(at - step, at + step)
        return (self.value(above) - self.value(below)) / (2 * step)

    def step_curve(self, scale: float, eps: float | None, *, short_steps: bool) -> StepCurve | None:
        """Returns a central difference's error, over `scale`, against its step. `eps` is among the steps."""
        op, analytic = self._op, self.slope()
        unit = float(op.unit[self._coordinate])
        longest = float(op.longest_step(self._coordinate, short_steps=short_steps))
        longest = min(longest, max(_CURVE_TO, _CURVE_TO_ULPS * op.format.eps) * max(unit, 1))
        shortest = max(2 * op.format.eps, _CURVE_FROM) * unit
        steps = np.geomspace(min(shortest, eps or shortest), max(longest, eps or longest), _CURVE_POINTS)
        if eps:
            steps[np.abs(np.log(steps / eps)).argmin()] = eps
        errors = {step: abs(self.central(step) - analytic) / (scale or 1.0) for step in steps.tolist()}
        finite = {step: error for step, error in errors.items() if math.isfinite(error)}
        across, up = ([float(f"{each:.3g}") for each in axis] for axis in (finite, finite.values()))
        return StepCurve(across, up, eps) if len(finite) > 2 else None

    def find_break(self, offsets: Array, heights: Array, height_at: Callable[[float], float]) -> Break | None:
        """Returns the largest rise between samples, if it survives bisection."""
        at = int(np.abs(np.diff(heights)).argmax())
        (low, high), (before, after) = offsets[at : at + 2], heights[at : at + 2]
        first_rise, halvings = abs(after - before), 0
        while halvings < _BISECTIONS:
            middle = self._representable((low + high) / 2)[0]
            if not low < middle < high:
                break
            height, halvings = height_at(middle), halvings + 1
            if abs(height - before) >= abs(after - height):
                high, after = middle, height
            else:
                low, before = middle, height
        rise = abs(after - before)
        # With no numbers left between the samples, only a rise that dwarfs the others is a break.
        sharp = rise > SHARP * (
            first_rise if halvings >= _ENOUGH_HALVINGS else 2 * np.abs(np.diff(heights)).sum()
        )
        return Break(float(low + high) / 2, float(before), float(after)) if sharp and rise > 0 else None
