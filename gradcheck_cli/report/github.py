"""Workflow commands that make GitHub Actions show findings beside the code."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from gradcheck_cli.report import wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.text import one_line, plain
from gradcheck_cli.results.gate import Gate, Standing, expect_met
from gradcheck_cli.results.model import OpResult, label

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
    standing = gate.standing(op)
    if standing is Standing.FAILED:
        return "error"
    if standing is Standing.UNSETTLED:
        return "warning"
    has_gaps = op.unchecked or any((op.test_misses or {}).values())
    return "notice" if (has_gaps or wording.tone(op) == "harmless") and not expect_met(op) else None


def _annotation(level: str, op: OpResult, gate: Gate) -> str:
    properties = _place(op) | {"title": f"{op.name}: {label(op)}"}
    lines = [wording.claim(op, gate), *(f"{heading}: {text}" for heading, text in wording.gaps(op))]
    if op.fix:
        lines += [f"Fix: {op.fix.advice}", op.fix.call or wording.fix_settings(op.fix)]
    if op.reproduce:
        lines.append(f"Reproduce: {op.reproduce}")
    listed = ",".join(
        f"{key}={one_line(text).translate(_PROPERTY_ESCAPES)}" for key, text in properties.items()
    )
    message = plain("\n".join(filter(None, lines))).translate(_MESSAGE_ESCAPES)
    return f"::{level} {listed}::{message}"


def _place(op: OpResult) -> dict[str, str]:
    """The line at fault if it is in the repository, or else the line that declares the op."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    for location in (op.findings[0].location if op.findings else None, op.declared_at):
        if place := wording.file_and_line(location):
            # Unlike Path.is_file, this takes any text, however long or odd.
            if not os.path.isfile(place[0]):  # noqa: PTH113
                continue
            path = Path(place[0]).resolve()
            if path.is_relative_to(workspace) and "site-packages" not in path.parts:
                return {"file": path.relative_to(workspace).as_posix(), "line": str(place[1])}
    return {}
