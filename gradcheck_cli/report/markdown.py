"""A Markdown summary, for a job's summary page or a comment on a pull request."""

from __future__ import annotations

import re

from gradcheck_cli.report import wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results.gate import Standing
from gradcheck_cli.results.model import OpResult, label
from gradcheck_cli.results.phrases import count

# GitHub drops a job summary over 1 MiB. This leaves room for the table.
_DETAILS_BYTES = 600_000
_WIDTH = 100  # of a code block in a comment


def render(report: Report) -> str:
    blocks = ["## gradcheck-doctor", f"**{wording.conclusion(report)}** {wording.tally(report)}"]
    if report.run.ops:
        blocks += [_table(report), *_details(report)]
    for title, lines in report.unmatched_lists():
        blocks += [title, "\n".join(f"- {_code(line)}" for line in lines)]
    if modes := wording.how_to_add_modes(report):
        blocks.append(modes)
    if environment := wording.environment(report):
        blocks.append(_code(environment))
    return "\n\n".join(blocks) + "\n"


def _table(report: Report) -> str:
    rows = [wording.SUMMARY_HEADINGS, ["---"] * len(wording.SUMMARY_HEADINGS)]
    for op in report.run.ops:
        remark = _escape(wording.gate_remark(op, report.gate))
        if report.gate.standing(op) is Standing.FAILED:
            remark = f"**{remark}**"
        name = _code(op.name).replace("|", r"\|")
        rows.append([name, _escape(label(op)), wording.headline(op), wording.failed_trials(op), remark])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _details(report: Report) -> list[str]:
    """The sections of the ops that have something to show, those that fail the gate first."""
    ops = [
        op
        for op in report.run.ops
        if op.verdict != "pass" or op.allowed or wording.has_gaps(op) or report.gate.objection(op)
    ]
    ops.sort(key=lambda op: list(Standing).index(report.gate.standing(op)))
    blocks: list[str] = []
    size = 0
    for op in ops:
        block = _section(op, report.verbose)
        size += len(block.encode())
        if size > _DETAILS_BYTES:
            return [*blocks, f"No room for the details of {count(len(ops) - len(blocks), 'more op')}."]
        blocks.append(block)
    return blocks


def _section(op: OpResult, verbose: bool) -> str:
    text = op_section(op, width=_WIDTH, verbose=verbose)
    fence = _backticks(text, at_least=3)
    return f"### {_code(op.name)}\n\n{fence}text\n{text}\n{fence}"


def _code(text: str) -> str:
    """The text as a code span, the one place where GitHub makes no link, mention, emoji or formula of it."""
    text = one_line(text)
    fence = _backticks(text, at_least=1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"


def _backticks(text: str, *, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", one_line(text))
