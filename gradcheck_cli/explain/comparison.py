"""The two sides of a failed comparison, in one form for every checker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradcheck_cli.explain.arrays import PrintedArray, PrintedEntry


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


@dataclass(frozen=True)
class Comparison:
    pairs: list[EntryPair] = field(default_factory=list)
    numerical: list[PrintedEntry] = field(default_factory=list)  # also those whose other side is cut off
    shape: tuple[int, int] | None = None  # inputs by outputs, where both Jacobians show in full
    selected: bool = False  # the checker printed only entries that failed
    oriented: bool = True  # it is known which side is the finite difference
    dtype: str | None = None
    worst: PrintedEntry | None = None  # the largest difference, where the checker states it
    limit: float | None = None  # what it allowed for `worst`
    failing_share: PrintedEntry | None = None  # per cent of all entries
    settings: dict[str, float] = field(default_factory=dict)

    @property
    def has_numbers(self) -> bool:
        return bool(self.pairs or self.numerical or self.worst)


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
