"""Reads what probes/fault_handler.c prints as a worker dies."""

from __future__ import annotations

import re

from gradcheck_cli.checks.memory.data import NativeFault, NativeFrame

_FAULT = re.compile(r"^gradcheck-doctor fault (\S+) ([0-9a-f]*) ([0-9a-f]{16})$", re.MULTILINE)
_FRAME = re.compile(r"^gradcheck-doctor frame ([0-9a-f]+) (\S+) (.+)$", re.MULTILINE)
_RUNTIME = re.compile(r"(?:^|/)(?:lib(?:c|m|pthread|gcc_s|stdc\+\+|gomp|c10|torch\w*)[.-]|ld-)[^/]*$")
_INTERPRETER = re.compile(r"(?:^|/)(?:(?:lib)?python[\d.]|python$|libffi|_ctypes)[^/]*$")
# x86 instructions that demand an aligned operand: SSE's moves and packed arithmetic, then AVX's moves.
_NEEDS_ALIGNMENT = re.compile(
    r"(?:66)?(?:4.)?0f(?:2[89b]|5[1-9a-f]|[67]f|e7)"
    r"|(?:c5.[014589cd]|c4.1.[014589cd]|62.1.[45cd]..)(?:2[89b]|[67]f|e7)"
)


def read_native_fault(output: str) -> NativeFault | None:
    fault = _FAULT.search(output)
    if not fault:
        return None
    frames = []
    for offset, symbol, library in _FRAME.findall(output, fault.end()):
        if _INTERPRETER.search(library):
            break
        if not _RUNTIME.search(library):
            frames.append(NativeFrame(library, int(offset, 16), None if symbol == "-" else symbol))
    access, address, instruction = fault.groups()
    return NativeFault(
        None if access == "-" else access,
        int(address, 16) if address else None,
        bool(_NEEDS_ALIGNMENT.match(instruction)),
        tuple(frames),
    )
