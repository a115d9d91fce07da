"""What to cast, in the language of the kernel."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.results.model import Finding, Fix
from gradcheck_cli.results.phrases import listed

_CASTS = {"Triton": "tl.program_id(0).to(tl.int64)", "CUDA": "int64_t(blockIdx.x) * blockDim.x"}
_NARROW_INDEX = re.compile(r"program_id\(|\bint(?:32_t)?\b.*(?:blockIdx|\*)")
_FUNCTION_START = re.compile(r"def |\S.*\(")


def _first_narrow_index(file: str, last: int) -> str | None:
    """Returns the first line of that function, as far as `last`, that seems to keep an index in 32 bits."""
    found = None
    for number in range(last, 0, -1):
        line = linecache.getline(file, number)
        if _FUNCTION_START.match(line):
            break
        if _NARROW_INDEX.search(line) and "int64" not in line:
            found = f"line {number} ({line.strip()})"
    return found


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    found = findings[0]
    if "periods" not in found.conditions or found.cause != "out-of-bounds":
        return None
    file, _, number = (found.location or "").rpartition(":")
    line = _first_narrow_index(file, int(number)) if number.isdigit() else None
    # Without such a line, the location may be the Python that launches a kernel in either language.
    languages = list(_CASTS) if line is None else ["Triton" if file.endswith(".py") else "CUDA"]
    casts = listed([f"{_CASTS[language]} in {language}" for language in languages])
    remedy = f"Cast each index to 64 bits before it is multiplied by a stride or a size: {casts}."
    return Fix(f"{remedy} Look first at {line}." if line else f"{remedy} Keep strides in 64 bits too.")
