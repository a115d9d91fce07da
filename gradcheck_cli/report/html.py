"""One self-contained HTML page, with no scripts and nothing to load."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from gradcheck_cli.report import grid, scales, section, svg, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.text import one_line, plain, with_short_paths
from gradcheck_cli.results.gate import Standing
from gradcheck_cli.results.model import Finding, OpResult, TrialOutcome, label

_GRID_ROWS, _GRID_MARKS = 200, 60
_STANDING_CLASSES = {Standing.FAILED: "defect", Standing.UNSETTLED: "unknown"}
_OUTCOME_CLASSES = {"pass": "pass", "too-large": "faint", "not-run": "faint"}
_STYLE = Path(__file__).with_name("page.css")
_SCOPE = "gradcheck-doctor"
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>gradcheck-doctor report</title>
"""


class _Markup(str):
    """Finished HTML. Any other string is escaped as it enters a tag."""


def _tag(name: str, *children: str, css: str = "", **attributes: str) -> _Markup:
    pairs = {"class": css, **attributes}.items()
    listed = "".join(f' {key}="{escape(one_line(value))}"' for key, value in pairs if value)
    inner = "".join(child if isinstance(child, _Markup) else escape(plain(child)) for child in children)
    return _Markup(f"<{name}{listed}>{inner}</{name}>")


def render(report: Report) -> str:
    body = [
        _tag("h1", "gradcheck-doctor"),
        _tag("p", wording.environment(report), css="faint"),
        _tag("p", _tag("strong", wording.conclusion(report))),
        _tag("p", wording.tally(report)),
        _summary(report) if report.run.ops else "",
        *(
            _tag("div", _tag("h3", title), _tag("ul", *(_tag("li", line) for line in lines)))
            for title, lines in report.unmatched_lists()
        ),
        *(_tag("section", *_op(op), id=f"op-{index}") for index, op in enumerate(report.run.ops)),
    ]
    return "\n".join(
        [f"{_HEAD}<style>\n{_STYLE.read_text()}</style>\n</head>\n<body>", *body, "</body>\n</html>\n"]
    )


def fragment(op: OpResult) -> str:
    """Returns one op's part of the page, for a notebook. Nested under a class, its style affects no more."""
    rules = re.sub(r"(:root|\bbody) \{", "& {", _STYLE.read_text())
    style = _Markup(f".{_SCOPE} {{\n{rules}& {{ margin: 0; padding: 1rem; }}\n}}")
    return _tag("div", _tag("style", style), _tag("div", *_op(op)), css=_SCOPE)


def _table(headings: list[str], rows: Iterable[list[str]], css: str = "") -> _Markup:
    head = _tag("thead", _tag("tr", *(_tag("th", heading) for heading in headings)))
    body = _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))
    return _tag("div", _tag("table", head, body, css=css), css="scroll")


def _summary(report: Report) -> _Markup:
    rows = []
    for index, op in enumerate(report.run.ops):
        link = _tag("a", one_line(op.name), href=f"#op-{index}")
        css = _STANDING_CLASSES.get(report.gate.standing(op), "")
        remark = _tag("span", wording.gate_remark(op, report.gate), css=css)
        rows.append([link, _verdict(op), wording.headline(op), wording.failed_trials(op), remark])
    return _table(wording.SUMMARY_HEADINGS, rows, css="ops")


def _verdict(result: OpResult | Finding) -> _Markup:
    return _tag("strong", label(result), css=wording.tone(result))


def _op(op: OpResult) -> Iterator[_Markup]:
    yield _tag("h2", one_line(op.name))
    yield _tag("p", _verdict(op), " ", wording.headline(op))
    yield from (_tag("p", finding.summary, css="summary") for finding in op.findings[:1])
    yield _rows(section.rows(op, verbose=True))
    yield from map(_figures, op.findings[:1])
    if op.trials:
        yield from _trials(op)
    for finding in op.findings[1:]:
        yield _tag("h3", "Also ", _verdict(finding), " ", wording.headline(op, finding))
        yield _tag("p", finding.summary, css="summary")
        yield from (_rows(section.finding_rows(finding)), _figures(finding))


def _rows(rows: list[section.Row]) -> _Markup:
    return _tag(
        "dl", *(cell for row in rows for cell in (_tag("dt", row.heading), _tag("dd", *_entries(row))))
    )


def _entries(row: section.Row) -> list[_Markup]:
    if row.is_code:
        return [_tag("pre", entry) for entry in row.entries]
    texts = map(with_short_paths, row.entries)
    if row.entries[1:]:
        return [_tag("ul", *(_tag("li", text) for text in texts))]
    return [_tag("span", *texts)]


def _trials(op: OpResult) -> Iterator[_Markup]:
    table = grid.TrialGrid(op, max_rows=_GRID_ROWS, max_marks=_GRID_MARKS)
    yield _tag("p", table.caption, css="faint")
    rows = ([*row.labels, _tag("span", *map(_mark, row.marks)), row.failures] for row in table.rows)
    yield _table([*table.columns, table.seed_span, ""], rows, css="grid")
    legend = (part for outcome in table.legend for part in (_mark(outcome), f" {outcome} "))
    yield _tag("p", *legend, table.omitted, css="faint")


def _mark(outcome: TrialOutcome | None) -> _Markup:
    if outcome is None:
        return _tag("span", css="mark")
    return _tag("span", grid.MARKS[outcome], css=f"mark {_OUTCOME_CLASSES.get(outcome, 'defect')}")


def _figures(finding: Finding) -> _Markup:
    figures = []
    if plot := scales.plot(finding.curve):
        figures.append(_tag("figure", _tag("figcaption", scales.CURVE_TITLE), _Markup(svg.curve(plot))))
    for title, error_map in (("in the input", finding.input_map), ("in the Jacobian", finding.jacobian_map)):
        if error_map and (shading := scales.Shading(error_map)).peak:
            caption = _tag("figcaption", f"errors {title}: {shading.axes}")
            entries = (_tag("span", text, css=f"shade{shade}") for shade, text in shading.legend.items())
            key = _tag("div", *entries, css="key")
            figures.append(_tag("figure", caption, _Markup(svg.heat_map(shading)), key, css="map"))
    return _tag("div", *figures, css="figures")
