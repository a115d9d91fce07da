"""Parses arrays as torch and NumPy print them: elided, cut off, complex, or in torch's oldest style."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

NUMBER = r"[-+]?(?:(?:\d{1,40}(?:\.(?!\.)\d{0,40})?|\.\d{1,40})(?:e[-+]?\d{1,3})?|nan|inf)"

_MAX_CHARACTERS = 40_000
_OPENING = re.compile(r" ?(?:\(? ?(?:tensor|(?:device)?array)\( ?|\( ?|variable containing: ){0,2}")
_TOKEN = re.compile(
    rf"""[ ,]{{0,4}}(?:(?P<gap>\.\.\.|[⋮⋱])|(?P<open>\[(?![a-mo-z]))|(?P<close>\])
    |columns\ \d{{1,6}}\ to\ \d{{1,6}}
    |(?P<real>{NUMBER})(?:\ ?(?P<imag>(?=[-+]){NUMBER})\ ?j)?(?P<factor>\ \*)?(?![\w.:]*[\w:]))""",
    re.VERBOSE,
)
_SUFFIX = re.compile(
    r"(?:, ?(?:device|grad_fn|size|shape)=(?:\([^()]{0,60}\)|[^,()]{1,60})){0,3}"
    r", ?dtype=(?:torch\.)?(\w{1,12})"
)
_OLD_SUFFIX = re.compile(r" ?\[torch\.(?:cuda\.)?\w{1,12}tensor of size")


@dataclass(frozen=True)
class PrintedEntry:
    value: complex
    slack: float  # how far the true value may lie from the printed one
    position: int


@dataclass
class PrintedArray:
    rows: list[list[PrintedEntry]] = field(default_factory=list)
    closed: bool = False
    elided: bool = False
    rows_before_gap: int | None = None
    dtype: str | None = None
    end: int = 0

    @property
    def entries(self) -> list[PrintedEntry]:
        return [entry for row in self.rows for entry in row]

    @property
    def whole(self) -> bool:
        return self.closed and not self.elided


def entry_from(found: re.Match[str], group: int | str) -> PrintedEntry:
    return PrintedEntry(float(found[group]), _slack(found[group]), found.start(group))


def parse_array(words: str, start: int) -> PrintedArray:
    """Reads the array or scalar at `start`, up to its end or the first thing that is no part of it."""
    opening = _OPENING.match(words, start)
    position = opening.end() if opening else start
    printed, depth, factor = PrintedArray(), 0, 1.0
    row: list[PrintedEntry] = []
    while position - start < _MAX_CHARACTERS and (token := _TOKEN.match(words, position)):
        position = token.end()
        if token["gap"]:
            printed.elided = True
            if not row and printed.rows_before_gap is None:
                printed.rows_before_gap = len(printed.rows)
        elif token["factor"]:
            factor = float(token["real"])
        elif token["real"]:
            row.append(_entry(token, factor))
            if depth == 0 and words.startswith((")", ", d", ", g", ", s"), position):
                printed.closed = True
                break
        elif token["open"] or token["close"]:
            printed.rows += [row] if row else []
            row = []
            depth += 1 if token["open"] else -1
            if depth <= 0:
                printed.closed = True
                break
    if not printed.closed:
        printed.closed = _OLD_SUFFIX.match(words, position) is not None
        if depth and row and not words.startswith(",", position):
            row.pop()  # its last digits, or its exponent, may be cut off
    printed.rows += [row] if row else []
    if printed.closed and (suffix := _SUFFIX.match(words, position)):
        printed.dtype = suffix[1]
    printed.end = position
    _even_out_slack(printed)
    return printed


def _entry(token: re.Match[str], factor: float) -> PrintedEntry:
    real = float(token["real"]) * factor
    value = complex(real, float(token["imag"])) if token["imag"] else real
    return PrintedEntry(value, _slack(token["real"]) * abs(factor), token.start("real"))


def _slack(number: str) -> float:
    mantissa, _, exponent = number.partition("e")
    if exponent and float(mantissa) == 0:
        return 0.0
    # torch prints "2." only for whole numbers, and NumPy drops trailing zeros.
    decimals = max(len(mantissa.partition(".")[2]), 4)
    return float(f"0.5e{int(exponent or 0) - decimals}")


def _even_out_slack(printed: PrintedArray) -> None:
    """Gives each zero the finest slack in its array: a bare 0. is as exact as the entries around it."""
    finest = min((entry.slack for entry in printed.entries if entry.value), default=None)
    if finest is not None:
        printed.rows = [
            [
                entry if entry.value else PrintedEntry(0.0, min(entry.slack, finest), entry.position)
                for entry in row
            ]
            for row in printed.rows
        ]


class EntryPair(NamedTuple):
    """One entry of a Jacobian on both sides. `n` and `a` are short for their values."""

    numerical: PrintedEntry
    analytical: PrintedEntry

    @property
    def n(self) -> complex:
        return self.numerical.value

    @property
    def a(self) -> complex:
        return self.analytical.value

    @property
    def slack(self) -> float:
        return self.numerical.slack + self.analytical.slack

    @property
    def error(self) -> float:
        """The part of the difference that rounding for print does not explain."""
        return max(size(self.n - self.a) - 1.5 * self.slack, 0.0)


def size(value: complex) -> float:
    # abs() of a complex number can overflow.
    return max(abs(value.real), abs(value.imag))


def pair_up(numerical: PrintedArray, analytical: PrintedArray) -> list[EntryPair]:
    """Pairs entries only as far as both sides were printed, or shortened, alike."""
    rows = list(zip(numerical.rows, analytical.rows, strict=False))
    gaps = {numerical.rows_before_gap, analytical.rows_before_gap}
    uneven = numerical.closed and analytical.closed and len(numerical.rows) != len(analytical.rows)
    if len(gaps) > 1 or uneven:
        rows = rows[: min((gap for gap in gaps if gap is not None), default=None)]
    pairs = []
    for left, right in rows:
        cut_off = (right is analytical.rows[-1] and not analytical.closed) or (
            left is numerical.rows[-1] and not numerical.closed
        )
        if len(left) != len(right) and not cut_off:
            break
        pairs += [EntryPair(n, a) for n, a in zip(left, right, strict=False)]
    return pairs
