"""The report that people read: a section for each op, and then the sum of the run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from gradcheck_cli.report import drawing, grid, scales, section, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.layout import Layout, print_blocks
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results.gate import Standing
from gradcheck_cli.results.model import ExitCode, Finding, OpResult, TrialOutcome, label

TONE_STYLES: dict[wording.Tone, str] = {
    "defect": "red",
    "unknown": "magenta",
    "harmless": "yellow",
    "pass": "green",
    "skipped": "dim",
}
_STANDING_STYLES = {Standing.FAILED: "bold red", Standing.UNSETTLED: "magenta"}
_OUTCOME_STYLES = {"pass": "green", "too-large": "dim", "not-run": "dim"}
_GRID_ROWS, _PASSING_GRID_ROWS, _GRID_MARKS = 16, 4, 30


def print_report(report: Report, console: Console) -> None:
    page = _Page(console.width, console.options.ascii_only, report.verbose)
    print_blocks(console, page.report(report))


def op_section(
    op: OpResult, *, width: int = 80, ascii_only: bool = False, verbose: bool = False, switch: str = ""
) -> str:
    """Returns one op's part of the report, without colour, for an assertion message or a test report.

    `switch` is how the reader would ask for the verbose form, such as "pytest -v".
    """
    page = _Page(width, ascii_only, verbose)
    hint = wording.how_to_see_more(switch) if switch and op.findings and not verbose else ""
    return "\n".join(line.plain for line in (*page.op(op), *page.prose(hint, "  ")))


class _Page(Layout):
    def __init__(self, width: int, ascii_only: bool, verbose: bool) -> None:
        super().__init__(width, ascii_only)
        self._verbose = verbose

    def report(self, report: Report) -> Iterator[Iterable[Text]]:
        """Yields the report's blocks. Neighbouring ops of one line each share a block."""
        titles: list[Text] = []
        for lines in (list(self.op(op)) for op in report.run.ops):
            if len(lines) == 1:
                titles += lines
            else:
                yield from (titles, lines)
                titles = []
        yield titles
        # By then the first findings have scrolled away.
        if sum(bool(op.findings) for op in report.run.ops) > 1 or (self._verbose and report.run.ops):
            yield self._summary(report)
        for title, entries in report.unmatched_lists():
            items = (line for entry in entries for line in self.prose(one_line(entry), "  - "))
            yield [*self.prose(title, style="bold"), *items]
        yield self._closing(report)

    def _closing(self, report: Report) -> Iterator[Text]:
        if len(report.run.ops) != 1:
            # A count stays on one line with its verdict.
            tally = re.sub(r"(?<=\d) ", "\xa0", wording.tally(report))
            yield from (Text(line.plain.replace("\xa0", " ")) for line in self.prose(tally))
        style = "bold green" if report.exit_code is ExitCode.OK else "bold red"
        yield from self.prose(wording.conclusion(report), style=style)
        yield from self.prose(wording.how_to_add_modes(report), style="dim")
        if self._verbose:
            yield from self.prose(one_line(wording.environment(report)), style="dim")
        elif report.run.ops:
            torch = one_line(report.run.environment.get("torch", "unknown"))
            yield from self.prose(f"torch {torch}. {wording.how_to_see_more('--verbose')}", style="dim")

    def _summary(self, report: Report) -> Iterator[Text]:
        rows = [[Text(heading, "bold") for heading in ("op", "verdict", "trials failed", "result")]]
        for op in report.run.ops:
            cells = op.name, label(op), wording.failed_trials(op), wording.gate_remark(op, report.gate)
            styles = "", TONE_STYLES[wording.tone(op)], "", _STANDING_STYLES.get(report.gate.standing(op), "")
            rows.append(list(map(Text, map(one_line, cells), styles)))
        return self.table([row[:1] for row in rows], [row[1:] for row in rows])

    def op(self, op: OpResult) -> Iterator[Text]:
        yield from self._title(f"{self.drawn('●')} {one_line(op.name)}  ", op)
        yield from self._rows(section.rows(op, verbose=self._verbose))
        if not self._verbose:
            return
        if op.trials:
            yield from self._trials(op)
        for finding in op.findings[:1]:
            yield from self._figures(finding)
        for finding in op.findings[1:]:
            yield Text()
            yield from self._title("  Also ", op, finding)
            yield from self._rows(section.finding_rows(finding))

    def _title(self, lead: str, op: OpResult, finding: Finding | None = None) -> Iterator[Text]:
        """Yields the verdict and the claim. A harmless finding's claim does not say that all is well."""
        result = finding or op
        style = f"bold {TONE_STYLES[wording.tone(result)]}"
        title = Text.assemble((lead, "bold"), (one_line(label(result)), style))
        headline = wording.headline(op, finding) if result.defect is False else ""
        if headline and title.cell_len + 2 + len(headline) <= self.width:
            yield title.append(f"  {headline}")
        else:
            yield title
            yield from self.prose(headline, "  ")
        if claimed := finding or next(iter(op.findings), None):
            yield from self.prose(claimed.summary, "  ", "bold")

    def _rows(self, rows: list[section.Row]) -> Iterator[Text]:
        for row in rows:
            for index, entry in enumerate(row.entries):
                if row.is_code:
                    yield from self.code(row.heading, entry)
                else:
                    yield from self.row("" if index else row.heading, entry, "- " if row.entries[1:] else "")

    def _trials(self, op: OpResult) -> Iterator[Text]:
        max_rows = _PASSING_GRID_ROWS if op.verdict == "pass" else _GRID_ROWS
        table = grid.TrialGrid(op, max_rows=max_rows, max_marks=_GRID_MARKS)
        labels = [[Text(name, "dim") for name in table.columns]]
        labels += [[Text(one_line(text)) for text in row.labels] for row in table.rows]
        results = [[Text(table.seed_span, "dim")]]
        results += [[Text.assemble(*map(self._mark, row.marks), f"  {row.failures}")] for row in table.rows]
        if not table.columns:  # there is one row, which the seeds label
            labels, results = results[:1], results[1:]
        yield Text()
        yield from self.prose(one_line(table.caption), "  ", "dim")
        yield from self.table(labels, results, "  ")
        yield from self.prose(table.omitted, "  ", "dim")
        legend = "  ".join(f"{self._mark(outcome).plain} {outcome}" for outcome in table.legend)
        yield from self.prose(legend, "  ", "dim")

    def _mark(self, outcome: TrialOutcome | None) -> Text:
        if outcome is None:
            return Text(" ")
        return Text(self.drawn(grid.MARKS[outcome]), _OUTCOME_STYLES.get(outcome, "red"))

    def _figures(self, finding: Finding) -> Iterator[Text]:
        if plot := scales.plot(finding.curve):
            yield from self._figure(scales.CURVE_TITLE, drawing.draw_curve(plot))
        shadings = (scales.Shading(each) for each in (finding.input_map, finding.jacobian_map) if each)
        # A map of one shade shows no place.
        if shading := next((each for each in shadings if len(each.legend) > 1), None):
            yield from self._figure(f"where the errors lie: {shading.axes}", drawing.draw_map(shading))

    def _figure(self, title: str, lines: list[str]) -> Iterator[Text]:
        yield Text()
        yield from self.prose(title, "  ", "dim")
        yield from (Text(f"  {self.drawn(line)}".rstrip()) for line in lines)
