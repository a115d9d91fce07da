"""The log scales that the terminal and the HTML page both draw on."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gradcheck_cli.results.model import ErrorMap, StepCurve
from gradcheck_cli.results.phrases import number

SHADES = 4  # of a map, one for each decade below its peak
_MIN_DECADES = 3  # of an axis, so that a flat curve looks flat
CURVE_TITLE = "relative error of the central difference, against its step"


@dataclass(frozen=True)
class Decades:
    """An axis from 10**low to 10**high."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float]) -> Decades:
        exponents = [math.log10(value) for value in values if value > 0] or [0.0]
        high = math.ceil(max(exponents))
        return cls(min(math.floor(min(exponents)), high - _MIN_DECADES), high)

    def place(self, value: float) -> float:
        """Where the value lies on the axis, from 0 to 1. Zero itself lies at the foot."""
        return self.place_exponent(math.log10(value)) if value > 0 else 0.0

    def place_exponent(self, exponent: float) -> float:
        return (exponent - self.low) / (self.high - self.low)

    def ticks(self, limit: int) -> range:
        return range(self.low, self.high + 1, math.ceil((self.high - self.low) / (limit - 1)))


@dataclass(frozen=True)
class Plot:
    points: list[tuple[float, float]]  # step, error
    eps: float | None
    steps: Decades
    errors: Decades

    @property
    def has_zero(self) -> bool:
        return any(error == 0 for _, error in self.points)


def plot(curve: StepCurve | None) -> Plot | None:
    """The curve's points and axes, or None where there is nothing to draw."""
    if curve is None:
        return None
    pairs = zip(curve.steps, curve.errors, strict=False)
    points = [(step, error) for step, error in pairs if 0 < step < math.inf and 0 <= error < math.inf]
    if len(points) < 2:
        return None
    eps = curve.eps if curve.eps and 0 < curve.eps < math.inf else None
    errors = Decades.around(error for _, error in points)
    if any(error == 0 for _, error in points):
        errors = Decades(errors.low - max(1, (errors.high - errors.low) // 4), errors.high)  # Room for zero.
    return Plot(points, eps, Decades.around([*(step for step, _ in points), eps or 0]), errors)


def peak(error_map: ErrorMap) -> float:
    return max((cell for row in error_map.cells for cell in row if math.isfinite(cell)), default=0.0)


def axes(error_map: ErrorMap) -> str:
    across = f"{error_map.columns} across"
    return across if len(error_map.cells) == 1 else f"{error_map.rows} down, {across}"


def shade(cell: float, top: float) -> int:
    """A cell's shade: 0 where nothing is off, up to SHADES within a decade of the peak."""
    if cell <= 0:
        return 0
    return SHADES - sum(cell <= top / 10**decade for decade in range(1, SHADES))


def shade_legend(error_map: ErrorMap) -> list[tuple[int, str]]:
    """The shades in use, darkest first, each with the errors that it stands for."""
    top = peak(error_map)
    used = sorted({shade(cell, top) for row in error_map.cells for cell in row}, reverse=True)
    return [
        (level, f"up to {number(top / 10 ** (SHADES - level), 2)}" if level else "none") for level in used
    ]
