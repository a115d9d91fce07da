"""Searches ranges of parameters, and shrinks a failing choice.

Shrinking holds the finding's identity fixed: a smaller choice counts only if it fails in the same way.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gradcheck_cli.plans.plan import ParamRange
from gradcheck_cli.results.model import Params

Fails = bool | None  # fails, passes, or None where the op rejects the choice

_PRIMES = (3, 5, 7, 11, 13, 17, 31, 37, 61, 67, 127, 131, 251, 257, 509, 1021)
_SCAN = 12  # values that are tried one by one; bugs need not be monotonic in a size
_EDGES_BEYOND = 4  # tried above a passing value, to tell "passes from" from "passes at" in few tests


def edges(span: ParamRange) -> list[int]:
    """Returns the values at which kernels tend to break, the likeliest first."""
    powers = [2**exponent for exponent in range(span.high.bit_length() + 1)]
    likeliest = [span.low, span.high, 1, *(power + 1 for power in reversed(powers)), *_PRIMES]
    others = [span.low + 1, *reversed(powers), *(power - 1 for power in reversed(powers))]
    return [value for value in dict.fromkeys(likeliest + others) if span.low <= value <= span.high]


def choices(ranges: Mapping[str, ParamRange], seed: int) -> Iterator[Params]:
    """Yields distinct choices until none is left. Each parameter meets its edges early, in random order."""
    generator = random.Random(seed)

    def values(span: ParamRange) -> Iterator[int]:
        while True:
            batch = edges(span)
            batch += [generator.randint(span.low, span.high) for _ in range(len(batch) // 2 + 1)]
            if len(ranges) > 1:
                generator.shuffle(batch)
            yield from batch

    corners = [tuple(span.low for span in ranges.values()), tuple(span.high for span in ranges.values())]
    space = math.prod(span.high - span.low + 1 for span in ranges.values())
    seen: set[tuple[int, ...]] = set()
    for choice in itertools.chain(corners, zip(*map(values, ranges.values()), strict=True)):
        if choice not in seen:
            seen.add(choice)
            yield dict(zip(ranges, choice, strict=True))
        if len(seen) == space:
            return


def least_with(holds: Callable[[int], bool], below: int, value: int) -> int:
    """Halves the gap from a value at which a property does not hold to one at which it does."""
    while value - below > 1:
        middle = (below + value) // 2
        below, value = (below, middle) if holds(middle) else (middle, value)
    return value


@dataclass
class Shrinker:
    ranges: Mapping[str, ParamRange]
    test: Callable[[Params], Fails]
    budget: int
    _known: dict[tuple[int, ...], Fails] = field(default_factory=dict)

    def fails(self, params: Params, **changes: int) -> Fails:
        params = {**params, **changes}
        key = tuple(params[name] for name in self.ranges)
        if key not in self._known and len(self._known) < self.budget:
            self._known[key] = self.test(params)
        return self._known.get(key)

    def _first(self, params: Params, name: str, low: int, high: int, wanted: bool) -> int | None:
        """Returns the least value in [low, high] with the wanted result, as far as edges and halving tell."""
        landmarks = (
            sorted({*range(low, min(low + _SCAN, high + 1)), *edges(ParamRange(low, high))})
            if low <= high
            else []
        )
        below = low - 1
        for value in landmarks:
            if self.fails(params, **{name: value}) is wanted:
                return least_with(lambda at: self.fails(params, **{name: at}) is wanted, below, value)
            below = value
        return None

    def shrink(self, params: Params) -> Params:
        while True:
            before = params
            for name, span in self.ranges.items():
                if (least := self._first(params, name, span.low, params[name] - 1, True)) is not None:
                    params = {**params, name: least}
            if params == before:
                # Sizes that constrain each other, such as an input's and a kernel's, only shrink together.
                movable = [name for name, span in self.ranges.items() if params[name] > span.low]
                steps = ({a: params[a] - 1, b: params[b] - 1} for a, b in itertools.combinations(movable, 2))
                params = {**params, **next((step for step in steps if self.fails(params, **step)), {})}
            if params == before:
                return params

    def boundary(self, params: Params) -> list[str]:
        """Returns phrases that say where the result turns as each parameter alone moves from `params`."""
        found = []
        for name, span in self.ranges.items():
            value = params[name]
            if value > span.low and self.fails(params, **{name: value - 1}) is False:
                found.append(f"fails from {name}={value}")
            if (passing := self._first(params, name, value + 1, span.high, False)) is not None:
                beyond = {
                    min(passing + 1, span.high),
                    min(passing + 2, span.high),
                    *edges(ParamRange(passing, span.high))[:_EDGES_BEYOND],
                }
                stays = not any(self.fails(params, **{name: larger}) for larger in sorted(beyond))
                found.append(f"passes {'from' if stays else 'at'} {name}={passing}")
        return found
