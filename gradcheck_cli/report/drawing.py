"""Draws the error against the step, and maps of the bad entries, in characters."""

from __future__ import annotations

import math
from itertools import zip_longest

from gradcheck_cli.report.scales import Plot, Shading
from gradcheck_cli.results.phrases import number

_PLOT_ROWS, _MAP_ROWS, _COLUMNS = 6, 12, 48
_SHADES = "·░▒▓█"


def draw_curve(plot: Plot) -> list[str]:
    def column(place: float) -> int:
        return round(place * (_COLUMNS - 1))

    canvas = [[" "] * _COLUMNS for _ in range(_PLOT_ROWS)]
    for step, error in plot.points:
        height = round(plot.errors.place(error) * (_PLOT_ROWS - 1))
        canvas[-1 - height][column(plot.steps.place(step))] = "●"
    (_, foot), (_, top) = plot.errors.ticks(2)
    labels = [top, *[""] * (_PLOT_ROWS - 2), foot]
    lines = [f"{label:>6} │{''.join(row)}" for label, row in zip(labels, canvas, strict=True)]

    axis, ticks = ["─"] * _COLUMNS, ""
    if plot.eps:
        axis[column(plot.steps.place(plot.eps))] = "▲"
        axis.append(f"  ▲ eps={number(plot.eps, 2)}")
    for place, label in plot.steps.ticks(6):
        ticks = f"{ticks.ljust(column(place))}{label} "
    return [*lines, f"{'':>6} └{''.join(axis)}", f"{'step':>6} {ticks}"]


def draw_map(shading: Shading) -> list[str]:
    # Rows that share a line show their worst, so that a lone bad entry survives.
    stride = math.ceil(len(shading.shades) / _MAP_ROWS)
    pooled = [
        [max(cells) for cells in zip_longest(*shading.shades[start : start + stride], fillvalue=0)]
        for start in range(0, len(shading.shades), stride)
    ]
    cell_width = 2 if 2 * len(pooled[0]) <= _COLUMNS else 1
    picture = [f"│{''.join(_SHADES[shade] * cell_width for shade in row)}" for row in pooled]
    return [*picture, "  ".join(f"{_SHADES[shade]} {text}" for shade, text in shading.legend.items())]
