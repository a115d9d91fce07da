"""Draws the error against the step, and maps of the bad entries, in characters."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest

from gradcheck_cli.report import scales
from gradcheck_cli.results.model import ErrorMap
from gradcheck_cli.results.phrases import number

_PLOT_ROWS = 6
_PLOT_COLUMNS = 48
_MAP_ROWS = 12
_MAP_COLUMNS = 48


@dataclass(frozen=True)
class Glyphs:
    point: str
    pointer: str
    upright: str
    corner: str
    rule: str
    shades: str


UNICODE = Glyphs("●", "▲", "│", "└", "─", "·░▒▓█")
ASCII = Glyphs("*", "^", "|", "+", "-", ".:+*#")


def draw_curve(plot: scales.Plot, glyphs: Glyphs) -> list[str]:
    def column(place: float) -> int:
        return round(place * (_PLOT_COLUMNS - 1))

    canvas = [[" "] * _PLOT_COLUMNS for _ in range(_PLOT_ROWS)]
    for step, error in plot.points:
        height = round(plot.errors.place(error) * (_PLOT_ROWS - 1))
        canvas[-1 - height][column(plot.steps.place(step))] = glyphs.point
    foot = "0" if plot.has_zero else f"1e{plot.errors.low}"
    labels = [f"1e{plot.errors.high}", *[""] * (_PLOT_ROWS - 2), foot]
    lines = [f"{label:>6} {glyphs.upright}{''.join(row)}" for label, row in zip(labels, canvas, strict=True)]

    axis, key = [glyphs.rule] * _PLOT_COLUMNS, ""
    if plot.eps:
        axis[column(plot.steps.place(plot.eps))] = glyphs.pointer
        key = f"  {glyphs.pointer} eps={number(plot.eps, 2)}"
    ticks = ""
    for exponent in plot.steps.ticks(6):
        ticks = ticks.ljust(column(plot.steps.place_exponent(exponent))) + f"1e{exponent} "
    return [*lines, f"{'':>6} {glyphs.corner}{''.join(axis)}{key}", f"{'step':>6} {ticks}"]


def draw_map(error_map: ErrorMap, glyphs: Glyphs) -> list[str]:
    top = scales.peak(error_map)
    shades = [[scales.shade(cell, top) for cell in row] for row in error_map.cells]
    # Rows that share a line show their worst, so that a lone bad entry survives.
    stride = math.ceil(len(shades) / _MAP_ROWS)
    pooled = [
        [max(cells) for cells in zip_longest(*shades[start : start + stride], fillvalue=0)]
        for start in range(0, len(shades), stride)
    ]
    cell_width = 2 if 2 * len(pooled[0]) <= _MAP_COLUMNS else 1
    picture = [
        f"{glyphs.upright}{''.join(glyphs.shades[level] * cell_width for level in row)}" for row in pooled
    ]
    legend = "  ".join(f"{glyphs.shades[level]} {text}" for level, text in scales.shade_legend(error_map))
    return [*picture, legend]
