"""Reads the numbers that each framework's checker prints after its message, into one form for them all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from gradcheck_cli.explain.arrays import (
    NUMBER,
    EntryPair,
    PrintedArray,
    PrintedEntry,
    entry_from,
    pair_up,
    parse_array,
)
from gradcheck_cli.explain.log import Log

_NEAR = 400
_N = f"({NUMBER})"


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
    failing_share: float | None = None  # of all entries, from 0 to 1
    settings: dict[str, float] = field(default_factory=dict)

    @property
    def has_numbers(self) -> bool:
        return bool(self.pairs or self.numerical or self.worst)


def read_torch(log: Log, start: int, end: int) -> Comparison:
    numerical, analytical = _torch_sides(log, start, end)
    if slow := log.first("jacobians in slow mode:", start, min(end, analytical.end + _NEAR + 200)):
        slow_numerical, slow_analytical = _torch_sides(log, slow.end(), end)
        if slow_analytical.rows or not analytical.rows:
            numerical, analytical = slow_numerical, slow_analytical
    stated = log.first(rf"difference \(slow mode\) is: (?:tensor\()?{_N}", start, end)
    pairs = pair_up(numerical, analytical)
    shape = (len(numerical.rows), len(numerical.rows[0])) if pairs else (0, 0)
    whole = numerical.whole and analytical.whole and 0 < len(pairs) == shape[0] * shape[1]
    return Comparison(
        pairs,
        numerical.entries,
        shape=shape if whole else None,
        dtype=numerical.dtype or analytical.dtype,
        worst=entry_from(stated, 1) if stated else None,
    )


def _torch_sides(log: Log, start: int, end: int) -> tuple[PrintedArray, PrintedArray]:
    numerical = array_after(log, "numerical ?:", start, min(end, start + _NEAR))
    reach = end if numerical.rows else min(end, start + _NEAR)
    return numerical, array_after(log, "analytical ?:", numerical.end, reach)


def read_caffe2(log: Log, start: int, end: int) -> Comparison:
    table = array_after(log, r"grad_estimate\] are:?", start, min(end, start + _NEAR))
    return _failing_only([EntryPair(row[2], row[1]) for row in table.rows if len(row) == 3])


def read_caffe(log: Log, start: int, end: int) -> Comparison:
    # Each entry is a message of its own, so this reads past `end`, up to where gtest closes the test.
    closing = log.first(r" failed \]", start, start + 20_000)
    entries = log.find(
        rf"computed_gradient evaluates to {_N}, estimated_gradient evaluates to {_N}(?=,)",
        start,
        closing.start() if closing else start + 20_000,
    )
    return _failing_only([EntryPair(entry_from(found, 2), entry_from(found, 1)) for found in entries])


def read_chainer(log: Log, start: int, end: int) -> Comparison:
    numerical = array_after(log, r"gradients \(numeric\):|gx_numeric =", start, end)
    analytical = array_after(log, r"gradients \(backward\):|gx_backward =", numerical.end, end)
    return _failing_only(pair_up(numerical, analytical)[:1])


def read_mxnet(log: Log, start: int, end: int) -> Comparison:
    numerical = array_after(log, r"numerical_\w{1,60}:", start, end)
    analytical = array_after(log, r"backward_\w{1,60}:", numerical.end, end)
    pairs = pair_up(numerical, analytical)
    worst = log.search(rf"\ba={_N}, b={_N}", start, min(end, start + _NEAR))
    settings = stated_tolerances(log, start, start + 120)
    if worst is None:
        return Comparison(pairs, numerical.entries, settings=settings)
    pair = EntryPair(entry_from(worst, 1), entry_from(worst, 2))
    others = [other for other in pairs if EntryPair(other.numerical, pair.numerical).error > 0]
    return Comparison([pair, *others], selected=not others, settings=settings)


def read_paddle(log: Log, start: int, end: int) -> Comparison:
    stated = log.search(rf"max gradient diff {_N} over limit {_N}", start, min(end, start + _NEAR))
    if stated is None:
        return Comparison()
    first = log.search(
        rf"error element is \d{{1,12}}, (?:expected )?{_N}, (?:but got )?{_N}",
        stated.end(),
        stated.end() + 120,
    )
    limit = float(stated[2])
    pairs = [EntryPair(entry_from(first, 1), entry_from(first, 2))] if first else []
    return replace(_failing_only(pairs), worst=entry_from(stated, 1), limit=limit, settings={"rtol": limit})


def read_bound(log: Log, start: int, end: int) -> Comparison:
    """Reads unittest's words for an error above its bound, which is how TensorFlow's tests end."""
    stated = log.search(rf"(?<![\w.]){_N}\)? not less than (?:or equal to )?{_N}", start - 60, start + 80)
    return Comparison(worst=entry_from(stated, 1), limit=float(stated[2])) if stated else Comparison()


def stated_tolerances(log: Log, start: int, end: int) -> dict[str, float]:
    stated = log.search(rf"rtol={_N},? (?:and )?atol={_N}", start, end)
    return {"atol": float(stated[2]), "rtol": float(stated[1])} if stated else {}


def array_after(log: Log, label: str, start: int, end: int) -> PrintedArray:
    found = log.search(label, start, end)
    return parse_array(log.words, found.end()) if found else PrintedArray(end=start)


def _failing_only(pairs: list[EntryPair]) -> Comparison:
    return Comparison(pairs, [pair.numerical for pair in pairs], selected=True)
