"""The HTML page's figures. They hold numbers only, and take their colours from the page's style sheet."""

from __future__ import annotations

from gradcheck_cli.report.scales import CURVE_TITLE, Plot, Shading
from gradcheck_cli.results.phrases import number

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 356, 20, 196
_MAP_SIDE, _MAX_CELL = 240, 24


def curve(plot: Plot) -> str:
    def x(place: float) -> float:
        return round(_LEFT + place * (_RIGHT - _LEFT), 1)

    def y(place: float) -> float:
        return round(_BOTTOM - place * (_BOTTOM - _TOP), 1)

    parts = []
    for place, label in plot.steps.ticks(7):
        parts += [_line(x(place), _TOP, x(place), _BOTTOM), _text(x(place), _BOTTOM + 18, label)]
    for place, label in plot.errors.ticks(7):
        parts += [_line(_LEFT, y(place), _RIGHT, y(place)), _text(_LEFT - 8, y(place) + 4, label, "end")]
    parts.append(_text(x(0.5), _BOTTOM + 36, "step"))
    if plot.eps:
        at = x(plot.steps.place(plot.eps))
        parts += [_line(at, _TOP, at, _BOTTOM, "eps"), _text(at, _TOP - 6, f"eps={number(plot.eps, 2)}")]
    places = [(x(plot.steps.place(step)), y(plot.errors.place(error))) for step, error in plot.points]
    parts.append(f'<polyline points="{" ".join(f"{left},{top}" for left, top in places)}"/>')
    for (left, top), (step, error) in zip(places, plot.points, strict=True):
        tip = f"step {number(step, 2)}: error {number(error, 2)}"
        parts.append(f'<circle cx="{left}" cy="{top}" r="3"><title>{tip}</title></circle>')
    return _svg(_RIGHT + 32, _BOTTOM + 44, CURVE_TITLE, parts)


def heat_map(shading: Shading) -> str:
    rows, columns = len(shading.shades), max(map(len, shading.shades))
    side = max(1, min(_MAX_CELL, _MAP_SIDE // max(rows, columns)))
    cells = [
        f'<rect class="shade{shade}" x="{column * side}" y="{row * side}" width="{side}" height="{side}">'
        f"<title>{number(shading.errors[row][column], 2)}</title></rect>"
        for row, line in enumerate(shading.shades)
        for column, shade in enumerate(line)
        if shade
    ]
    ground = '<rect class="shade0" width="100%" height="100%"/>'
    # Outlines show how many cells a patch holds, where they are large enough to bear one.
    group = '<g class="cells">' if side >= _MAX_CELL // 2 else "<g>"
    return _svg(columns * side, rows * side, "heat map of relative errors", [ground, group, *cells, "</g>"])


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg role="img" aria-label="{label}" {size}>{"".join(parts)}</svg>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "rule") -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
