"""Turns the native frames of a fault or an allocation into a function, a file and a line."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradcheck_cli.checks.memory.data import NativeFrame
from gradcheck_cli.results.model import Finding

_SECONDS = 60
_NAME_LENGTH = 200  # a mangled name has no brackets to cut at
_SOURCE_LINE = re.compile(r"(?!\?\?).+:[1-9]\d*")
# An accessor or an intrinsic that was inlined is not where the mistake lies.
_HEADERS = re.compile(r"^/usr/(?:include|lib)/|/torch/include/|/include/c\+\+/")


def _sources(frame: NativeFrame) -> list[tuple[str, str]]:
    """Returns each function and file:line, innermost inlined call first. Empty without debug info."""
    program = shutil.which("addr2line")
    if program is None:
        return []
    command = [program, "--functions", "--demangle", "--inlines", "-e", frame.library, hex(frame.offset)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return []
    lines = run.stdout.splitlines()
    return [
        (function, source[0])
        for function, line in zip(lines[::2], lines[1::2], strict=False)
        if (source := _SOURCE_LINE.match(line)) and not _HEADERS.search(line)
    ]


def _bare(function: str) -> str:
    """Returns the function's name without template and argument lists, which can be very long."""
    return re.split(r"[<(]", function.replace("(anonymous namespace)::", ""))[0][:_NAME_LENGTH]


def with_native_line(finding: Finding, frames: Sequence[NativeFrame], event: str) -> Finding:
    """Places the finding at the innermost line of `frames`. `event` begins the sentence that says so."""
    if not frames:
        return finding
    caller = f", called from {finding.location}" if finding.location else ""
    for frame in frames:
        for function, location in _sources(frame):
            line = f"{event} in {_bare(function)} at {location}{caller}."
            # A library built elsewhere names files that are not here.
            here = Path(location.rpartition(":")[0]).exists()
            best = location if here else finding.location or location
            return replace(finding, location=best, evidence=[*finding.evidence, line])
    frame = frames[0]
    spot = f"{Path(frame.library).name}+{frame.offset:#x}"
    line = (
        f"{event} in {f'{_bare(frame.symbol)} ({spot})' if frame.symbol else spot}{caller}. "
        "Its line needs a build with -g, and addr2line."
    )
    return replace(finding, evidence=[*finding.evidence, line])
