"""Detects round-off by its fingerprint.

A central difference is a whole number of the output's ulps divided by 2 * eps, and an ulp is a power of
two. Where that step is coarser than the printed digits, the numerical entries visibly lie on a grid.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median_low

from gradcheck_cli.explain.arrays import PrintedEntry
from gradcheck_cli.explain.comparison import EntryPair, size
from gradcheck_cli.plans.plan import Setting

_OTHER_USUAL_EPS = (1e-5, 1e-4, 1e-3, 1e-2)
_FLOAT32_ULP = 2.0**-23


@dataclass(frozen=True)
class PrintedGrid:
    step: float
    eps: float
    sure_step: float  # a few values may be large multiples of a finer step than `step`

    def explains(self, pair: EntryPair) -> bool:
        """Whether the error is within a few ulps of the output, plus the rounding of x + eps."""
        return pair.error <= 3 * self.sure_step + self._drift * size(pair.n)

    def may_explain(self, pair: EntryPair) -> bool:
        """A looser `explains`, for an output that is larger than the others, or that cancels."""
        if not pair.a:
            # An output that does not depend on an input does not move with it, however it is rounded.
            return pair.error <= 2 * self.sure_step
        own_step = min(_coarsest_step(pair.numerical, self.eps), _FLOAT32_ULP / self.eps)
        noise = max(6 * self.sure_step, 1.5 * self.step, 4 * own_step)
        return pair.error <= noise + 2 * self._drift * size(pair.n)

    @property
    def _drift(self) -> float:
        return min(_FLOAT32_ULP / self.eps, 0.15)


def find_grid(entries: list[PrintedEntry], eps: float | None) -> PrintedGrid | None:
    distinct = list({size(entry.value): entry for entry in entries if size(entry.value) > 0}.values())[:200]
    # Each eps that has to be guessed is one more chance of a coincidence.
    candidates = [(eps, 0.02)] if eps else [(Setting.eps, 0.02), *((e, 1e-4) for e in _OTHER_USUAL_EPS)]
    for candidate, allowed_chance in candidates if distinct else []:
        steps = [_coarsest_step(entry, candidate) for entry in distinct]
        # Any number lies on a grid a few times as coarse as its last digit.
        chances = [min(8 * _slack(entry) / step, 1.0) for entry, step in zip(distinct, steps, strict=True)]
        if math.prod(chances) < allowed_chance and median_low(chances) < 0.4:
            step = median_low(steps)
            return PrintedGrid(
                step, candidate, min(step, _FLOAT32_ULP / candidate) if len(distinct) < 3 else step
            )
    return None


def _slack(entry: PrintedEntry) -> float:
    return entry.slack + _FLOAT32_ULP * size(entry.value)


def _coarsest_step(entry: PrintedEntry, eps: float) -> float:
    value, slack = size(entry.value), _slack(entry)
    change = (value + slack) * 2 * eps
    if not 1e-300 < change < 1e300:
        return slack or 1.0
    step = 2.0 ** math.floor(math.log2(change)) / (2 * eps)
    while step > 2 * slack and abs(math.remainder(value, step)) > slack:
        step /= 2
    return step or 1.0
