"""Reads native stacks, such as the one that probes/fault_handler.c prints as a worker dies."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import dropwhile, takewhile

from gradcheck_cli.checks.memory.data import NativeFault, NativeFrame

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
        None if access == "-" else access,
        int(address, 16) if address else None,
        bool(_NEEDS_ALIGNMENT.match(instruction)),
        _own_frames(frames),
    )
