"""Tells which integers may be addresses. A native library's handle means nothing in another process."""

from __future__ import annotations

import functools
from pathlib import Path

# Where a 64-bit process has its mappings. The heap of a Python that is not position-independent lies lower.
_HIGH = range(2**44, 2**48)
_LOWEST = 2**16  # Linux maps nothing below this
_ALIGNMENT = 8  # of any struct with a pointer in it
# Constants are often multiples of these, and under one in 500 addresses is.
_ROUND = (10_000, 2**16)


class Addresses:
    def __contains__(self, number: int) -> bool:
        if number in _HIGH:
            return True
        if number < _LOWEST or number % _ALIGNMENT or any(number % unit == 0 for unit in _ROUND):
            return False
        return any(number in mapping for mapping in self._low_mappings)

    @functools.cached_property
    def _low_mappings(self) -> list[range]:
        return [mapping for mapping in writable_mappings() if mapping.start < _HIGH.start]


def writable_mappings() -> list[range]:
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span, mode, *_ in rows if b"w" in mode]
