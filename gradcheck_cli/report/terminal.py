"""The report that people read: a summary table, then a section for each op."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradcheck_cli.report import drawing, grid, scales, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.text import one_line, page_width, plain, with_short_paths, wrap_words
from gradcheck_cli.results.gate import Standing
from gradcheck_cli.results.model import ExitCode, Finding, Fix, OpResult, TrialOutcome, label

TONE_STYLES: dict[wording.Tone, str] = {
    "defect": "red",
    "unknown": "magenta",
    "harmless": "yellow",
    "pass": "green",
    "skipped": "dim",
}
_STANDING_STYLES = {Standing.FAILED: "bold red", Standing.UNSETTLED: "magenta"}
_OUTCOME_STYLES = {"pass": "green", "too-large": "dim", "not-run": "dim"}
_MAX_NAME_COLUMN = 28
_HEADING_COLUMN = 12
_GRID_ROWS, _PASSING_GRID_ROWS, _GRID_MARKS = 16, 4, 30


def print_report(report: Report, console: Console) -> None:
    layout = _Layout(console.width, ascii_only=console.options.ascii_only)
    console.print(Text("\n").join(layout.report(report)), soft_wrap=True)


def op_section(op: OpResult, *, width: int = 80, ascii_only: bool = False) -> str:
    """One op's part of the report, without colour, for an assertion message or a test report."""
    return "\n".join(line.plain for line in _Layout(width, ascii_only=ascii_only).op(op))


def _pad(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _column_widths(rows: list[list[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


class _Layout:
    """Yields the lines of a report. It breaks them itself, since Rich would split a long path or command."""

    def __init__(self, width: int, *, ascii_only: bool) -> None:
        self._width = page_width(width)
        self._ascii_only = ascii_only
        self._glyphs = drawing.ASCII if ascii_only else drawing.UNICODE

    def report(self, report: Report) -> Iterator[Text]:
        yield from self._prose(one_line(wording.environment(report)), "", style="dim")
        if report.run.ops:
            yield Text()
            yield from self._summary(report)
        for op in report.run.ops:
            yield Text()
            yield from self.op(op)
        for title, lines in report.unmatched_lists():
            yield Text()
            yield from self._prose(title, "", style="bold")
            for line in lines:
                yield from self._prose(one_line(line), "  - ")
        yield Text()
        # A count stays on one line with its verdict.
        tally = re.sub(r"(?<=\d) ", "\xa0", wording.tally(report))
        yield from (Text(line.replace("\xa0", " ")) for line in self._wrap(tally, 0))
        style = "bold green" if report.exit_code is ExitCode.OK else "bold red"
        yield from self._prose(wording.conclusion(report), "", style=style)

    def op(self, op: OpResult) -> Iterator[Text]:
        blocks = [
            list(self._trials(op)),
            *(
                list(self._finding(op, finding, further=index > 0))
                for index, finding in enumerate(op.findings)
            ),
            list(self._closing(op)),
        ]
        yield from self._title(f"{self._glyphs.point} {one_line(op.name)}  ", op)
        for block in filter(None, blocks):
            if op.findings:
                yield Text()
            yield from block

    def _summary(self, report: Report) -> Iterator[Text]:
        rows = [["op", "verdict", "failed", "gate"]]
        styles = [["bold"] * 4]
        for op in report.run.ops:
            remark = wording.gate_remark(op, report.gate)
            rows.append([one_line(cell) for cell in (op.name, label(op), wording.failed_trials(op), remark)])
            standing = _STANDING_STYLES.get(report.gate.standing(op), "")
            styles.append(["", TONE_STYLES[wording.tone(op)], "", standing])
        widths = _column_widths(rows)
        widths[0] = min(widths[0], max(_MAX_NAME_COLUMN, self._width - sum(widths[1:]) - 6))
        for row, row_styles in zip(rows, styles, strict=True):
            if cell_len(row[0]) > widths[0]:
                yield Text(row[0])
                row[0] = ""
            line = Text("  ").join(map(Text, map(_pad, row, widths), row_styles))
            line.rstrip()
            yield line

    def _title(self, lead: str, op: OpResult, finding: Finding | None = None) -> Iterator[Text]:
        result = finding or op
        style = TONE_STYLES[wording.tone(result)]
        title = Text.assemble((lead, "bold"), (one_line(label(result)), f"bold {style}"))
        headline = wording.headline(op, finding)
        if headline and title.cell_len + 2 + len(headline) <= self._width:
            yield title.append(f"  {headline}")
        else:
            yield title
            yield from self._prose(headline, "  ")

    def _trials(self, op: OpResult) -> Iterator[Text]:
        if not op.trials:
            return
        max_rows = _PASSING_GRID_ROWS if op.verdict == "pass" else _GRID_ROWS
        table = grid.arrange(op, max_rows=max_rows, max_marks=_GRID_MARKS)
        yield from self._prose(one_line(table.caption), "  ", "dim")
        yield from self._grid_rows(table)
        yield from self._prose(table.omitted, "  ", "dim")
        legend = "  ".join(f"{self._mark(outcome).plain} {outcome}" for outcome in table.legend)
        yield from self._prose(legend, "  ", "dim")
        yield from self._prose(wording.missed_by_stock(op), "  ")

    def _grid_rows(self, table: grid.TrialGrid) -> Iterator[Text]:
        results = [Text.assemble(*map(self._mark, row.marks), f"  {row.tally}") for row in table.rows]
        for result in results:
            result.rstrip()
        seeds = Text(table.seed_span, "dim")
        if not table.columns:
            yield Text.assemble("  ", seeds, "  ", results[0])
            return
        labels = [table.columns, *(list(map(one_line, row.labels)) for row in table.rows)]
        widths = _column_widths(labels)
        leads = [Text("  " + "  ".join(map(_pad, row, widths))) for row in labels]
        leads[0].stylize("dim")
        fits = leads[0].cell_len + 2 + max(end.cell_len for end in (seeds, *results)) <= self._width
        for lead, end in zip(leads, (seeds, *results), strict=True):
            if fits:
                yield lead + "  " + end
            else:
                lead.rstrip()
                yield from (lead, Text("    ") + end)

    def _mark(self, outcome: TrialOutcome | None) -> Text:
        if outcome is None:
            return Text(" ")
        return Text(grid.MARKS[outcome][self._ascii_only], _OUTCOME_STYLES.get(outcome, "red"))

    def _finding(self, op: OpResult, finding: Finding, *, further: bool) -> Iterator[Text]:
        if further:
            yield from self._title("  Also ", op, finding)
        yield from self._prose(finding.summary, "  ")
        for evidence in finding.evidence:
            yield from self._prose(evidence, "  - ")
        for heading, text in wording.facts(finding):
            yield from self._field(heading, text)
        if not further:
            yield from self._figures(finding)

    def _figures(self, finding: Finding) -> Iterator[Text]:
        if plot := scales.plot(finding.curve):
            yield from self._figure(scales.CURVE_TITLE, drawing.draw_curve(plot, self._glyphs))
        maps = (finding.input_map, finding.jacobian_map)
        # A map of one shade shows no place.
        if error_map := next((each for each in maps if each and len(scales.shade_legend(each)) > 1), None):
            title = f"where the errors lie: {scales.axes(error_map)}"
            yield from self._figure(title, drawing.draw_map(error_map, self._glyphs))

    def _figure(self, title: str, lines: list[str]) -> Iterator[Text]:
        yield Text()
        yield from self._prose(title, "  ", "dim")
        yield from (Text(f"  {line}".rstrip()) for line in lines)

    def _closing(self, op: OpResult) -> Iterator[Text]:
        for heading, text in wording.remarks(op):
            yield from self._field(heading, text)
        if op.fix:
            yield from self._fix(op.fix)
        if op.reproduce:
            yield from self._command("Reproduce", plain(op.reproduce))

    def _command(self, heading: str, command: str) -> Iterator[Text]:
        lead = self._heading(heading)
        if lead.cell_len + cell_len(command) > self._width:
            lead.rstrip()
            yield lead
            lead = Text("    ")
        yield lead + Text(command, "cyan")

    def _fix(self, fix: Fix) -> Iterator[Text]:
        yield from self._field("Fix", fix.advice)
        yield from self._field("Settings", wording.fix_settings(fix))
        yield from self._field("Checked", wording.fix_proof(fix))
        if fix.call:
            yield Text()
            yield from (Text(f"    {line}".rstrip(), "cyan") for line in plain(fix.call).splitlines())
            yield Text()

    def _heading(self, heading: str) -> Text:
        return Text.assemble("  ", (heading.ljust(_HEADING_COLUMN), "bold"))

    def _field(self, heading: str, text: str) -> Iterator[Text]:
        lead = self._heading(heading)
        for index, line in enumerate(self._wrap(text, len(lead))):
            yield (Text(" " * len(lead)) if index else lead) + line

    def _prose(self, text: str, lead: str, style: str = "") -> Iterator[Text]:
        for index, line in enumerate(self._wrap(text, len(lead))):
            yield Text(((" " * len(lead) if index else lead) + line).rstrip(), style)

    def _wrap(self, text: str, indent: int) -> Iterator[str]:
        for line in with_short_paths(plain(text)).splitlines():
            yield from wrap_words(line, self._width - indent) or [""]
