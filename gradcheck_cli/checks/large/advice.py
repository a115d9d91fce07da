"""What to cast, in the language of the kernel."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.results.model import Finding, Fix

_CAST = (
    "Cast each index to 64 bits before it is multiplied by a stride or a size: "
    "tl.program_id(0).to(tl.int64) in Triton, and int64_t(blockIdx.x) * blockDim.x in CUDA. Keep sizes, "
    "strides and loop counters in int64_t too. Or refuse such sizes with a clear error."
)
_NARROW_INDEX = re.compile(r"program_id\(|\bint(?:32_t)?\b.*(?:blockIdx|\*)")
_FUNCTION_START = re.compile(r"def |\S.*\(")


def _narrow_indices(location: str) -> list[str]:
    """Returns the lines of that function, as far as the location, that seem to keep an index in 32 bits."""
    file, _, last = location.rpartition(":")
    found = []
    for number in range(int(last) if last.isdigit() else 0, 0, -1):
        line = linecache.getline(file, number)
        if _FUNCTION_START.match(line):
            break
        if _NARROW_INDEX.search(line) and "int64" not in line:
            found.append(f"line {number} ({line.strip()})")
    return found[::-1]


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    found = findings[0]
    if "periods" not in found.conditions or found.cause != "out-of-bounds":
        return None
    lines = _narrow_indices(found.location or "")
    return advice_for(found, f"Start with the index of {lines[0]}. {_CAST}" if lines else _CAST)
