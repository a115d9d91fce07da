"""The log scales that the terminal and the HTML page both draw on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradcheck_cli.results.model import ErrorMap, StepCurve
from gradcheck_cli.results.phrases import number

_SHADES = 4  # of a map, one for each decade below its peak
_MIN_DECADES = 3  # of an axis, so that a flat curve looks flat
CURVE_TITLE = "relative error of the central difference, against its step"


class LogAxis:
    """The whole decades around some values. If one of them is zero, it lies at the foot, set apart."""

    def __init__(self, values: Sequence[float]) -> None:
        exponents = [math.log10(value) for value in values if value > 0] or [0.0]
        self._has_zero, self._high = 0 in values, math.ceil(max(exponents))
        self._low = min(math.floor(min(exponents)), self._high - _MIN_DECADES)
        if self._has_zero:
            self._low -= max(1, (self._high - self._low) // 4)

    def place(self, value: float) -> float:
        """Returns where the value lies on the axis, from 0 to 1."""
        return (math.log10(value) - self._low) / (self._high - self._low) if value > 0 else 0.0

    def ticks(self, limit: int) -> list[tuple[float, str]]:
        """Returns the places and labels of some decades, from the foot up."""
        span = self._high - self._low
        return [
            (rise / span, "0" if self._has_zero and not rise else f"1e{self._low + rise}")
            for rise in range(0, span + 1, math.ceil(span / (limit - 1)))
        ]


class Plot(NamedTuple):
    points: list[tuple[float, float]]  # step, error
    eps: float | None
    steps: LogAxis
    errors: LogAxis


def plot(curve: StepCurve | None) -> Plot | None:
    """Returns the curve's points and axes, or None where there is nothing to draw."""
    pairs = zip(curve.steps, curve.errors, strict=False) if curve else ()
    points = [(step, error) for step, error in pairs if 0 < step < math.inf and 0 <= error < math.inf]
    if curve is None or len(points) < 2:
        return None
    eps = curve.eps if curve.eps and 0 < curve.eps < math.inf else None
    steps, errors = zip(*points, strict=True)
    return Plot(points, eps, LogAxis([*steps, eps] if eps else steps), LogAxis(errors))


class Shading:
    """A map's cells as shades: 0 where nothing is off, and the darkest within a decade of the peak."""

    def __init__(self, error_map: ErrorMap) -> None:
        self.errors = error_map.cells
        self.peak = max((cell for row in self.errors for cell in row if math.isfinite(cell)), default=0.0)
        tops = [self.peak / 10 ** (_SHADES - shade) for shade in range(_SHADES + 1)]
        self.shades = [
            [0 if cell <= 0 else _SHADES - sum(cell <= top for top in tops[1:-1]) for cell in row]
            for row in self.errors
        ]
        used = sorted({shade for row in self.shades for shade in row}, reverse=True)
        self.legend = {shade: f"up to {number(tops[shade], 2)}" if shade else "none" for shade in used}
        across = f"{error_map.columns} across"
        self.axes = across if len(self.errors) == 1 else f"{error_map.rows} down, {across}"
