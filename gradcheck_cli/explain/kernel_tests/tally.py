"""Reads what a failed element-wise assertion states: torch's, NumPy's, Liger's, or pytest's of allclose."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace

from gradcheck_cli.explain.arrays import (
    NUMBER,
    EntryPair,
    PrintedEntry,
    entry_from,
    pair_up,
    parse_array,
    size,
)
from gradcheck_cli.explain.checkers import Comparison, array_after, stated_tolerances
from gradcheck_cli.explain.context import DTYPES
from gradcheck_cli.explain.log import Log

_N = f"({NUMBER})"
_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})"
_INDEX = r"[(\[]?(\d[\d, ]{0,80})[)\]]?"
_FIGURES, _LISTING = 700, 4000  # characters from the message's start
# assert_close's tolerances, as (atol, rtol), give the dtype away where the test left them alone.
_DTYPE_OF_DEFAULTS = {
    (1e-5, 1.6e-2): "bfloat16", (1e-5, 1e-3): "float16", (1e-5, 1.3e-6): "float32", (1e-7, 1e-7): "float64",
}  # fmt: skip


@dataclass(frozen=True)
class Tally:
    """How many elements failed, and by how much. Either side of a pair may be the op's."""

    count: int | None = None
    total: int | None = None
    share: PrintedEntry | None = None  # of all elements, from 0 to 1
    absolute: PrintedEntry | None = None  # the greatest difference
    relative: PrintedEntry | None = None
    index: tuple[int, ...] = ()  # of the greatest absolute difference
    pairs: list[EntryPair] = field(default_factory=list)
    settings: dict[str, float] = field(default_factory=dict)
    dtype: str | None = None
    sampled: bool = False  # the share and the differences come from the few pairs shown


def read_tally(log: Log, start: int, end: int) -> Tally:
    """Reads the assertion of a test that compares a kernel with a reference."""
    end = min(end, start + _LISTING)
    if log.words.startswith("allclose of ", start):
        return _allclose_call(log, start, end)
    tally = _stated(log, start, end)
    return tally if tally.absolute else _listed_entries(log, start, end, tally)


def read_allclose(log: Log, start: int, end: int, *, oriented: bool = False) -> Comparison:
    """Reads the same assertions in a test that takes finite differences. JAX puts those second."""
    tally = _stated(log, start, min(end, start + _LISTING))
    limit = None if tally.pairs else tally.settings.get("atol")
    return Comparison(
        tally.pairs,
        selected=len(tally.pairs) == 1,
        oriented=oriented,
        dtype=tally.dtype,
        worst=None if limit is None else tally.absolute,
        limit=limit,
        failing_share=tally.share.value.real if tally.share else None,
        settings=tally.settings,
    )


def _stated(log: Log, start: int, end: int) -> Tally:
    near = min(end, start + _FIGURES)
    tally = _differences(log, start, near, _counts(log, start, near))
    if missing := log.search(r"(nan|inf) location mismatch", start, near):
        tally = replace(tally, absolute=entry_from(missing, 1))
    actual = array_after(log, r" (?:x|actual): (?=\w{0,6}array)", start, end)
    desired = array_after(log, r" (?:y|desired): (?=\w{0,6}array)", actual.end, end)
    return replace(
        tally,
        pairs=pair_up(desired, actual),
        settings=stated_tolerances(log, start, near) or tally.settings,
        dtype=DTYPES.get(actual.dtype or "") or tally.dtype,
    )


def _counts(log: Log, start: int, end: int) -> Tally:
    both = rf"(?:mismatched elements: |found ){_COUNT} (?:/|element\(s\) \(out of) {_COUNT}"
    if found := log.search(both, start, end):
        count, total = (int(number.replace(",", "")) for number in found.groups())
        return Tally(count, total, PrintedEntry(count / max(total, count, 1), 0.0, found.start()))
    if found := log.search(rf"mismatch:? {_N}%", start, end):
        return Tally(share=PrintedEntry(float(found[1]) / 100, 0.0, found.start()))
    if log.words.startswith("scalars ", start):
        return Tally(1, 1, PrintedEntry(1.0, 0.0, start))
    found = log.search(rf"mismatched elements: {_COUNT}", start, end)
    return Tally(count=int(found[1].replace(",", "")) if found else None)


def _differences(log: Log, start: int, end: int, tally: Tally) -> Tally:
    stated = (
        rf" difference(?: among violations)?(?::| was) {_N}(?: at index {_INDEX})?(?: \(up to {_N} allowed)?"
    )
    absolute = log.search("(?:absolute|greatest)" + stated, start, end)
    relative = log.search("relative" + stated, start, end)
    allowed = {"atol": absolute, "rtol": relative}
    settings = {name: float(found[3]) for name, found in allowed.items() if found and found[3]}
    return replace(
        tally,
        absolute=entry_from(absolute, 1) if absolute else None,
        relative=entry_from(relative, 1) if relative else None,
        index=_index(absolute[2] or "") if absolute else (),
        settings=settings,
        dtype=_DTYPE_OF_DEFAULTS.get((settings.get("atol", 0.0), settings.get("rtol", 0.0))),
    )


def _listed_entries(log: Log, start: int, end: int, tally: Tally) -> Tally:
    """Reads a list of the first failing entries. How far the last one lies shows how dense they are."""
    side = rf"\w{{1,30}}\[[^\]]{{0,80}}\] = {_N}"
    listed = log.search_all(rf"mismatch at index \(([\d, ]{{0,80}})\): {side}, {side}", start, end)
    if not listed:  # old releases of NumPy print only the share and the arrays
        differing = [pair for pair in tally.pairs if not pair.error <= 0]
        return _from_sample(tally, differing, tally.share) if differing and tally.share else tally
    pairs = [EntryPair(entry_from(found, 3), entry_from(found, 2)) for found in listed]
    passed = math.prod(position + 1 for position in _index(listed[-1][1]))
    return _from_sample(tally, pairs, PrintedEntry(min(len(pairs) / passed, 1.0), 0.0, listed[-1].start()))


def _allclose_call(log: Log, start: int, end: int) -> Tally:
    """Reads the two tensors that pytest shows. It cuts out their middles, so only their starts pair up."""
    openings = log.search_all(r"(?:>\(|\), )(?=tensor\()", start, min(end, start + _FIGURES))[:2]
    sides = [parse_array(log.words, opening.end()) for opening in openings]
    if len(sides) < 2 or not all(side.rows for side in sides):
        return Tally()
    leading = [
        [entry for entry in side.entries if "..." not in log.words[opening.end() : entry.position + 12]]
        for side, opening in zip(sides, openings, strict=True)
    ]
    pairs = [EntryPair(second, first) for first, second in zip(*leading, strict=False)]
    stated = log.search_all(rf"\b([ar]tol)={_N}", start, min(end, start + _FIGURES))
    settings = {"atol": 1e-8, "rtol": 1e-5} | {found[1]: float(found[2]) for found in stated}
    failing = [p for p in pairs if not p.error <= settings["atol"] + settings["rtol"] * size(p.n)]
    if not failing:
        return Tally(settings=settings)
    share = PrintedEntry(len(failing) / len(pairs), 0.0, failing[0].analytical.position)
    return _from_sample(Tally(settings=settings), failing, share)


def _from_sample(tally: Tally, pairs: list[EntryPair], share: PrintedEntry) -> Tally:
    differences = [(size(pair.n - pair.a), pair) for pair in pairs]
    absolute, worst = max(differences, key=lambda item: math.inf if math.isnan(item[0]) else item[0])
    relative = max(error / size(pair.n) if pair.n else math.inf for error, pair in differences)
    position = worst.analytical.position
    return replace(
        tally,
        share=tally.share or share,
        absolute=PrintedEntry(absolute, 0.0, position),
        relative=PrintedEntry(relative, 0.0, position),
        pairs=pairs,
        sampled=True,
    )


def _index(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,15}", text))
