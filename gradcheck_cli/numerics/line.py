"""One Jacobian entry, followed along its own coordinate.

The invariant: if the backward is right, its integral along any line equals the change in the forward.
That holds across kinks and however the function curves, so a steady drift between the two is a proof.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradcheck_cli.numerics.series import points_at_once, values_and_gradients_at, values_at
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.rounding.tolerances import noise_bound

Array = NDArray[np.float64]

_POINTS_A_SIDE = 16
# From -1 to 1 through 0, unevenly, so that it cannot keep step with evenly spaced kinks.
_GRID = np.linspace(-1, 1, 2 * _POINTS_A_SIDE + 1)
_GRID += (_GRID % 1 != 0) * np.sin(np.arange(len(_GRID)) ** 2) / (4 * _POINTS_A_SIDE)
SHARP = 0.3  # of a rise, that a break keeps under bisection; a smooth one keeps an eighth after three
_TELLING_HALVINGS = 3
_BISECTIONS = 12
PRECISE_STEP = 1e-6  # near the cube root of float64's rounding, where that and curvature balance


@dataclass(frozen=True)
class Drift:
    """The forward's slope minus the backward's, over a stretch of the line."""

    value: float
    bar: float
    sigma: float
    ripple: float = 0.0  # the most that the backward departs from a straight line between two samples

    @property
    def proven(self) -> float:
        return max(0.0, abs(self.value) - self.bar)


@dataclass(frozen=True)
class Samples:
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
        return np.diff(self.t) * (self.a[1:] + self.a[:-1]) / 2

    def drift(self, sigma: float) -> Drift:
        if len(self.t) <= 2:
            return Drift(0.0, np.inf, sigma)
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
        return Drift(rise / width, (noise_bound(sigma) + quadrature) / width, sigma, ripple)


@dataclass(frozen=True)
class Break:
    offset: float
    before: float
    after: float


def central_slope(vector_op: VectorOp, x: Tensor, coordinate: int, output: int, step: float) -> float:
    """Returns one entry's central difference at any point of an op in float64."""
    ends = x.repeat(2, 1)
    ends[:, coordinate] += x.new_tensor([-step, step])
    below, above = values_at(vector_op, ends)[:, output].tolist()
    return float(above - below) / (2 * step)


def sample_along(own: VectorOp, truth: VectorOp, direction: Tensor, u: Tensor, reach: float) -> Samples:
    """Samples u . outputs on the line x + t * direction, with the slope from `own`'s backward."""
    parts, weighed = [], u.nonzero()[:, 0]
    for offsets in own.x.new_tensor(reach * _GRID).split(points_at_once(own)):
        exact = own.x + offsets[:, None] * direction
        points = own.round(exact)
        values, gradients = values_and_gradients_at(own, points, u)
        values = values if truth is own else values_at(truth, points)
        # Rounding takes each point a little off the line.
        astray = (gradients * (points - exact).nan_to_num_(0.0)).sum(1)
        parts.append(torch.stack([values[:, weighed].double() @ u[weighed] - astray, gradients @ direction]))
    heights, slopes = torch.cat(parts, 1).cpu().numpy()
    return Samples(reach * _GRID, heights, slopes).where(np.isfinite(heights) & np.isfinite(slopes))


class Line:
    def __init__(self, own: VectorOp, truth: VectorOp, coordinate: int, output: int) -> None:
        """Takes slopes from `own`'s backward, and values from `truth`'s forward."""
        self._own, self._truth = own, truth
        self._coordinate, self._output = coordinate, output
        self._cotangent = own.one_hot(output)
        self._dtype = own.inputs[own.input_of(coordinate)].real_dtype
        self.origin = float(own.x[coordinate])

    def _representable(self, offsets: Array) -> Array:
        points: Array = torch.from_numpy(offsets + self.origin).to(self._dtype).double().numpy()
        return points - self.origin

    def _point(self, offset: float) -> torch.Tensor:
        x = self._own.x.clone()
        x[self._coordinate] = self.origin + offset
        return x

    def value(self, offset: float) -> float:
        return float(self._truth.values(self._point(offset))[self._output])

    def value_and_slope(self, offset: float) -> tuple[float, float]:
        values, gradient = self._own.values_and_gradient(self._point(offset), self._cotangent)
        value = float(values[self._output]) if self._truth is self._own else self.value(offset)
        return value, float(gradient[self._coordinate])

    def _values_and_slopes(self, positions: torch.Tensor) -> torch.Tensor:
        points = self._own.x.repeat(len(positions), 1)
        points[:, self._coordinate] = positions
        values, gradients = values_and_gradients_at(self._own, points, self._cotangent)
        if self._truth is not self._own:
            values = values_at(self._truth, points)
        return torch.stack([values[:, self._output], gradients[:, self._coordinate]])

    def sample(self, reach: float) -> Samples:
        offsets = np.unique(self._representable(reach * _GRID))
        parts = self._own.x.new_tensor(offsets + self.origin).split(points_at_once(self._own))
        values, slopes = torch.cat([self._values_and_slopes(part) for part in parts], 1).cpu().numpy()
        return Samples(offsets, values, slopes).where(np.isfinite(values) & np.isfinite(slopes))

    def central(self, step: float, at: float = 0.0) -> float:
        below, above = self._representable(np.array([at - step, at + step]))
        return (self.value(above) - self.value(below)) / (2 * step)

    def find_break(self, offsets: Array, heights: Array, height_at: Callable[[float], float]) -> Break | None:
        """Returns the largest rise between samples, if it survives bisection."""
        at = int(np.abs(np.diff(heights)).argmax())
        (low, high), (before, after) = offsets[at : at + 2], heights[at : at + 2]
        first_rise, halvings = abs(after - before), 0
        while halvings < _BISECTIONS:
            middle = self._representable(np.array([(low + high) / 2]))[0]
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
            first_rise if halvings >= _TELLING_HALVINGS else 2 * np.abs(np.diff(heights)).sum()
        )
        return Break(float(low + high) / 2, float(before), float(after)) if sharp and rise > 0 else None
