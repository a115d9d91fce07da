"""Finds the errors that a test prints for each tensor, such as `dq diff: 0.0156 ratio: 0.0031`."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from gradcheck_cli.explain.arrays import NUMBER
from gradcheck_cli.explain.kernel_tests.subject import GRADIENT_NAME, OUTPUT_NAME
from gradcheck_cli.explain.log import Log

MAX_FIGURES = 50_000
_ROW_GAP = 300  # room for a logger's prefix
_LABEL = 90
_VALUE = (
    r"(?:(?: (?:in |for |of |on )?\(?(?P<after>[a-z][\w.]{0,40})\)?)? ?[:=] ?| )(?:tensor\()?"
    rf"(?![-+])(?=\d{{1,40}}[.e%]|nan|inf)(?P<value>{NUMBER})(?P<percent> ?%)?(?!\w|\.\d)"
    r"(?:, [dg][^()]{{0,120}}\))?"
)
_MEASURES = (rf"diff(?:erence)?{_VALUE}", rf"err(?:or)?(?![ _]ratio){_VALUE}", rf"ratio{_VALUE}")
_RELATIVE = {"rel", "relative", "ratio", "rtol", "normalized"}
_LARGEST = {"max", "maximum", "greatest"}
_AVERAGE = {"mean", "median", "avg", "average", "rms", "l2", "norm"}
_BASELINE = {"pytorch", "baseline"}  # the error of plain torch in the same dtype
_QUALIFIERS = _RELATIVE | _LARGEST | _AVERAGE | _BASELINE | {"abs", "absolute", "err", "error", "diff"}
_BARE_GRADIENT = ("grad", "grads", "gradient", "gradients")


class Measure(NamedTuple):
    relative: bool
    largest: bool  # of one element, where the others are averages
    baseline: bool


@dataclass(frozen=True)
class Figure:
    tensor: str
    measure: Measure
    value: float = field(compare=False)
    printed: str
    position: int = field(compare=False)
    asserted: bool = field(compare=False)  # its row is the message of a failed assertion

    @property
    def of_gradient(self) -> bool:
        return re.search(GRADIENT_NAME, self.tensor.lower()) is not None

    @property
    def of_output(self) -> bool:
        return not self.of_gradient and re.search(OUTPUT_NAME, self.tensor.lower()) is not None


def find_tables(log: Log) -> Iterator[list[Figure]]:
    """Yields each run of figures, which ends at a long gap or where a tensor's figure comes again."""
    table: dict[tuple[str, Measure], Figure] = {}
    last: Figure | None = None
    previous = 0
    matches = heapq.merge(*(log.find(measure) for measure in _MEASURES), key=lambda found: found.start())
    for found in islice(matches, MAX_FIGURES):
        if found.start() < previous:
            continue
        apart = found.start() - previous > _ROW_GAP
        figure = _figure(log, found, max(previous, found.start() - _LABEL), None if apart else last)
        previous, last = found.end(), figure
        if table and (apart or (figure and (figure.tensor, figure.measure) in table)):
            yield list(table.values())
            table = {}
        if figure:
            table[figure.tensor, figure.measure] = figure
    if table:
        yield list(table.values())


def _figure(log: Log, found: re.Match[str], start: int, last: Figure | None) -> Figure | None:
    if log.words[found.start() - 1 : found.start()].isalpha():
        return None  # the end of a longer word, as in ValueError
    tokens = log.search_all(r"(?<![\w.])[a-z][a-z0-9_.]{0,60}", start, found.start())[-7:]
    spans = [token.span() for token in tokens] + ([found.span("after")] if found["after"] else [])
    names, qualifiers = _label(log, spans)
    qualifiers |= {"ratio"} if found[0].startswith("ratio") else set()
    relative = bool(qualifiers & _RELATIVE or found["percent"])
    largest = bool(qualifiers & _LARGEST) or not (relative or qualifiers & _AVERAGE)
    asserted = log.search(r"assertionerror: [^:]{0,60}$", start, found.start()) is not None
    if names:
        tensor = _tensor(log, names)
    elif last:
        tensor, asserted = last.tensor, last.asserted
    else:
        return None
    value = float(found["value"]) / (100 if found["percent"] else 1)
    measure = Measure(relative, largest, bool(qualifiers & _BASELINE))
    return Figure(tensor, measure, value, found["value"], found.start(), asserted)


def _label(log: Log, words: list[tuple[int, int]]) -> tuple[list[tuple[int, int]], set[str]]:
    """Splits a label into possible names, and the words around the last of them that qualify the figure."""
    names: list[tuple[int, int]] = []
    qualifiers: set[str] = set()
    for start, end in reversed(words):
        parts = log.words[start:end].rstrip("_.").split("_")
        trailing = set()
        while parts and parts[-1] in _QUALIFIERS:
            trailing.add(parts.pop())
        if parts:
            names.insert(0, (start, start + len("_".join(parts))))
        if len(names) < 2:
            qualifiers |= trailing
    return names, qualifiers


def _tensor(log: Log, names: list[tuple[int, int]]) -> str:
    """Returns the word of a label that names its tensor: the last known name, or else the last word."""
    words = [log.as_written(*span) for span in names[-3:]]
    for pattern in (GRADIENT_NAME, OUTPUT_NAME):
        for index, word in reversed(list(enumerate(words))):
            if word.lower() in _BARE_GRADIENT:
                return " ".join(words[index:] if index + 1 < len(words) else words[-2:])
            if re.search(pattern, word.lower()):
                return word
    return words[-1]
