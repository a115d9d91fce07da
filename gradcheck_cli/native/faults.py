"""Reads the native stack that fault_handler.c prints as a worker dies, and finds its source lines."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from pathlib import Path

from gradcheck_cli.results.model import Finding

_FAULT = re.compile(r"^gradcheck-doctor fault (\S+) ([0-9a-f]*) ([0-9a-f]{16})$", re.MULTILINE)
_FRAME = re.compile(r"^gradcheck-doctor frame ([0-9a-f]+) (\S+) (.+)$", re.MULTILINE)
_RUNTIME = re.compile(r"(?:^|/)(?:lib(?:c|m|pthread|gcc_s|stdc\+\+|gomp|c10|torch\w*)[.-]|ld-)[^/]*$")
_TORCH = re.compile(r"(?:^|/)libtorch_[^/]*$")
_INTERPRETER = re.compile(r"(?:^|/)(?:(?:lib)?python[\d.]|python$|libffi|_ctypes)[^/]*$")
# x86 instructions that demand an aligned operand: SSE's moves and packed arithmetic, then AVX's moves.
_NEEDS_ALIGNMENT = re.compile(
    r"(?:66)?(?:4.)?0f(?:2[89b]|5[1-9a-f]|[67]f|e7)"
    r"|(?:c5.[014589cd]|c4.1.[014589cd]|62.1.[45cd]..)(?:2[89b]|[67]f|e7)"
)
_SECONDS = 60
_NAME_LENGTH = 200  # a mangled name has no brackets to cut at
_SOURCE_LINE = re.compile(r"(?!\?\?).+:[1-9]\d*")
# An accessor or an intrinsic that was inlined is not where the mistake lies.
_HEADERS = re.compile(r"^/usr/(?:include|lib)/|/torch/include/|/include/c\+\+/")


@dataclass(frozen=True)
class NativeFrame:
    library: str
    offset: int
    symbol: str | None


@dataclass(frozen=True)
class NativeFault:
    verb: str  # "reads", "writes", or "reaches" if that is not known
    address: int | None
    misaligned: bool
    frames: tuple[NativeFrame, ...]  # innermost first, without those of the C library, torch and Python


def _own_frames(stack: Iterable[NativeFrame]) -> tuple[NativeFrame, ...]:
    """Returns the op's own frames, from the innermost to where Python called them."""
    native = takewhile(lambda frame: not _INTERPRETER.search(frame.library), stack)
    return tuple(frame for frame in native if not _RUNTIME.search(frame.library))


def callers_of_torch(stack: Iterable[NativeFrame]) -> tuple[NativeFrame, ...]:
    """Returns the op's own frames that made the innermost call into torch. Empty if Python made it."""
    return _own_frames(dropwhile(lambda frame: not _TORCH.search(frame.library), stack))


def read_native_fault(output: str) -> NativeFault | None:
    fault = _FAULT.search(output)
    if not fault:
        return None
    frames = (
        NativeFrame(library, int(offset, 16), None if symbol == "-" else symbol)
        for offset, symbol, library in _FRAME.findall(output, fault.end())
    )
    access, address, instruction = fault.groups()
    return NativeFault(
        "reaches" if access == "-" else f"{access}s",
        int(address, 16) if address else None,
        bool(_NEEDS_ALIGNMENT.match(instruction)),
        _own_frames(frames),
    )


def _sources(frame: NativeFrame) -> list[tuple[str, str]]:
    """Returns each function and file:line, innermost inlined call first. Empty without debug info."""
    command = ["addr2line", "--functions", "--demangle", "--inlines", "-e", frame.library, hex(frame.offset)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    lines = run.stdout.splitlines()
    return [
        (function, source[0])
        for function, line in zip(lines[::2], lines[1::2], strict=False)
        if (source := _SOURCE_LINE.match(line)) and not _HEADERS.search(line)
    ]


def bare_name(function: str) -> str:
    """Returns the function's name without template and argument lists, which can be very long."""
    return re.split(r"[<(]", function.replace("(anonymous namespace)::", ""))[0][:_NAME_LENGTH]


def with_native_line(finding: Finding, frames: Sequence[NativeFrame], event: str) -> Finding:
    """Places the finding at the innermost line of `frames`. `event` begins the sentence that says so."""
    if not frames:
        return finding
    caller = f", called from {finding.location}" if finding.location else ""
    for frame in frames:
        for function, location in _sources(frame):
            line = f"{event} in {bare_name(function)} at {location}{caller}."
            # A library built elsewhere names files that are not here.
            here = Path(location.rpartition(":")[0]).exists()
            best = location if here else finding.location or location
            return replace(finding, location=best, evidence=[*finding.evidence, line])
    frame = frames[0]
    spot = f"{Path(frame.library).name}+{frame.offset:#x}"
    line = (
        f"{event} in {f'{bare_name(frame.symbol)} ({spot})' if frame.symbol else spot}{caller}. "
        "Its line needs a build with -g, and addr2line."
    )
    return replace(finding, evidence=[*finding.evidence, line])
