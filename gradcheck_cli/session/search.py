"""Searches ranges of parameters, and shrinks a failing choice.

Shrinking holds the finding's identity fixed: a smaller choice counts only if it fails in the same way.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from gradcheck_cli.checks import CHECKS, MEMORY_ONLY
from gradcheck_cli.checks.base import Examination, Scope
from gradcheck_cli.checks.facts import Rejection
from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.plans.plan import ParamRange
from gradcheck_cli.results.decision import settle
from gradcheck_cli.results.model import Finding, Params, Status, label
from gradcheck_cli.results.phrases import count
from gradcheck_cli.session.examination import Cut, Examiner, is_last

Fails = bool | None  # fails, passes, or None where the choice shows neither

_PRIMES = (3, 5, 7, 11, 13, 17, 31, 37, 61, 67, 127, 131, 251, 257, 509, 1021)
_SCAN = 12  # values that are tried one by one; bugs need not be monotonic in a size
_EDGES_BEYOND = 4  # tried above a passing value, to tell "passes from" from "passes at" in few tests
_REJECTIONS_PER_CHOICE = 20
_SHRINK_BUDGET = 200


def search(examiner: Examiner, dtype: str, fixed: Params) -> list[Examination]:
    """Tries choices on one seed, as far as a defect. The smallest failing one, or the first, gets all."""
    plan, rejected, defect = examiner.plan, 0, None
    quick = Scope(plan.seeds[:1], plan.settings, thorough=False)
    accepted: list[Params] = []
    examined: list[Examination] = []
    most = plan.search_budget * _REJECTIONS_PER_CHOICE
    for choice in itertools.islice(choices(plan.ranges, plan.seed), most):
        examiner.say(f"searching {len(accepted) + 1}/{plan.search_budget}")
        last = examiner.at_each_order(dtype, fixed | choice, quick)
        if any(exam.facts(Cut) for exam in last):
            examiner.cut_short(f"further choices of parameters in {dtype}", Status.CUT)
            return examined + last
        if last[0].facts(Rejection) and not is_last(last[0]):
            rejected += 1
            continue
        accepted.append(fixed | choice)
        examined += last
        defect = next((f for f in settle([f for exam in last for f in exam.findings]) if f.defect), None)
        if defect or len(accepted) == plan.search_budget or is_last(last[-1]):
            break
    if not accepted:
        return last
    tried = count(len(accepted), "choice")
    skipped = f", and skipped {rejected:,} that the op rejects" if rejected else ""
    examiner.notes.append(f"The search in {dtype} tried {tried} of parameters{skipped}.")
    if is_last(last[-1]):
        return examined
    params = _shrink(examiner, defect) if defect else accepted[0]
    return examined + examiner.at_each_order(dtype, params, Scope(plan.seeds, plan.settings))


def _shrink(examiner: Examiner, defect: Finding) -> Params:
    """Returns the smallest choice that shows the defect, and gives the examiner its finding."""
    examiner.say("shrinking")
    point, checks = point_of(defect), MEMORY_ONLY if defect.verdict == "memory" else CHECKS
    seen, cuts = [defect], []

    def fails(params: Params) -> Fails:
        exam = examiner.at(replace(point, params=params), Scope([point.seed], (), thorough=False), checks)
        cuts.extend(exam.facts(Cut))
        if alike := [found for found in exam.findings if label(found) == label(defect)]:
            seen.extend(alike)
            return True
        is_harmless = all(found.defect is False for found in exam.findings)
        return False if is_harmless and not cuts and not exam.facts(Rejection) else None

    shrinker = Shrinker(examiner.plan.ranges, fails, _SHRINK_BUDGET)
    params = shrinker.shrink(defect.params)
    boundary = shrinker.boundary(params)
    if cuts:
        examiner.cut_short("shrinking the failing choice")
    smallest = next(found for found in seen if found.params == params)
    examiner.findings.append(replace(smallest, boundary=[] if cuts else boundary))
    return params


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


def least_with(holds: Callable[[int], bool], candidates: Iterable[int], below: int = 0) -> int | None:
    """Returns the least value over `below` at which a property holds, or None if it holds at no candidate.

    It tries the candidates in ascending order, and halves the gap under the first at which it holds.
    """
    for value in sorted(candidates):
        if holds(value):
            while value - below > 1:
                middle = (below + value) // 2
                below, value = (below, middle) if holds(middle) else (middle, value)
            return value
        below = value
    return None


@dataclass
class Shrinker:
    """Lowers each parameter while the choice still fails, in at most `budget` tests."""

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
        candidates = {*range(low, min(low + _SCAN, high + 1)), *edges(ParamRange(low, high))}
        return least_with(lambda value: self.fails(params, **{name: value}) is wanted, candidates, low - 1)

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
                edges_beyond = edges(ParamRange(passing, span.high))[:_EDGES_BEYOND]
                beyond = sorted({passing + 1, passing + 2, *edges_beyond})
                stays = not any(self.fails(params, **{name: at}) for at in beyond if at <= span.high)
                found.append(f"passes {'from' if stays else 'at'} {name}={passing}")
        return found
