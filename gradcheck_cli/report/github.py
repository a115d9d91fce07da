"""Workflow commands that make GitHub Actions show findings beside the code."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from gradcheck_cli.report import section, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.text import one_line, plain, with_short_paths
from gradcheck_cli.results.gate import Gate, Standing, expect_met
from gradcheck_cli.results.model import OpResult, label

_LEVELS = {Standing.FAILED: "error", Standing.UNSETTLED: "warning"}
_MESSAGE_ESCAPES = {ord("%"): "%25", ord("\n"): "%0A"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextmanager
def commands_stopped(console: Console) -> Iterator[None]:
    """Turns workflow commands off meanwhile, or the runner would obey error text that looks like one."""
    token = uuid.uuid4().hex
    console.out(f"::stop-commands::{token}")
    try:
        yield
    finally:
        console.out(f"::{token}::")


def annotate(report: Report) -> list[str]:
    return [
        _annotation(level, op, report.gate) for op in report.run.ops if (level := _level(op, report.gate))
    ]


def _level(op: OpResult, gate: Gate) -> str | None:
    is_notable = (wording.has_gaps(op) or wording.tone(op) == "harmless") and not expect_met(op)
    return _LEVELS.get(gate.standing(op), "notice" if is_notable else None)


def _annotation(level: str, op: OpResult, gate: Gate) -> str:
    properties = _place(op) | {"title": f"{op.name}: {label(op)}"}
    lines = [wording.ci_message(op, gate)]
    for row in section.rows(op, verbose=False):
        lines += [f"{row.heading}: {entry}" if row.heading else entry for entry in row.entries]
    listed = ",".join(
        f"{key}={one_line(text).translate(_PROPERTY_ESCAPES)}" for key, text in properties.items()
    )
    message = with_short_paths(plain("\n".join(lines))).translate(_MESSAGE_ESCAPES)
    return f"::{level} {listed}::{message}"


def _place(op: OpResult) -> dict[str, str]:
    """The line at fault if it is in the repository, or else the line that declares the op."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    lines = [line for found in op.findings[:1] for line in (section.line_at_fault(found), found.location)]
    for location in filter(None, (*lines, op.declared_at)):
        if place := re.match(r"(.+?):(\d+)\b", location):
            # Unlike Path.is_file, this takes any text, however long or odd.
            if not os.path.isfile(place[1]):  # noqa: PTH113
                continue
            path = Path(place[1]).resolve()
            if path.is_relative_to(workspace) and "site-packages" not in path.parts:
                return {"file": path.relative_to(workspace).as_posix(), "line": place[2]}
    return {}
