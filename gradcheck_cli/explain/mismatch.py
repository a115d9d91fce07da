"""A comparison together with what the rest of the log says about it: what the rules reason from."""

from __future__ import annotations

import cmath
import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

from gradcheck_cli.explain.arrays import EntryPair, PrintedEntry, size
from gradcheck_cli.explain.checkers import Comparison
from gradcheck_cli.explain.failure import LoggedSetup
from gradcheck_cli.plans.plan import Setting

WIDE_DTYPES = ("float64", "complex128")
_OTHER_USUAL_EPS = (1e-5, 1e-4, 1e-3, 1e-2)
_FLOAT32_ULP = 2.0**-23


@dataclass(frozen=True)
class Mismatch:
    comparison: Comparison
    setup: LoggedSetup
    warned: bool  # torch said that an input is not float64
    by_torch: bool

    @property
    def wide(self) -> bool:
        return self.setup.dtype in WIDE_DTYPES and not self.warned

    @property
    def narrow(self) -> bool:
        """Whether the check probably ran below float64. Checkers other than torch's default to float32."""
        if self.warned or self.setup.dtype:
            return not self.wide
        return not self.by_torch or self.coarse_step

    @property
    def eps(self) -> float:
        return self.setup.settings.get("eps", Setting.eps if self.by_torch else 1e-3)

    @property
    def coarse_step(self) -> bool:
        return self.eps >= 1e-4

    @cached_property
    def pairs(self) -> list[EntryPair]:
        return [pair for pair in self.comparison.pairs if cmath.isfinite(pair.n) and cmath.isfinite(pair.a)]

    @cached_property
    def nonzero(self) -> list[EntryPair]:
        """The pairs that are not zero on both sides. Most of a Jacobian is, which shows no agreement."""
        return [
            pair for pair in self.pairs if max(size(pair.n), size(pair.a)) > pair.slack + 1e-9 * self.scale
        ]

    @cached_property
    def off(self) -> list[EntryPair]:
        """The pairs that disagree, the worst first."""
        off = [
            pair for pair in self.nonzero if pair.error > 1e-3 * size(pair.n) + min(1e-5, 1e-3 * self.scale)
        ]
        return sorted(off, key=lambda pair: -pair.error)

    @cached_property
    def far_off(self) -> list[EntryPair]:
        return [pair for pair in self.off if pair.error > 0.05 * max(size(pair.n), 0.3 * self.scale)]

    @cached_property
    def scale(self) -> float:
        return max((max(size(pair.n), size(pair.a)) for pair in self.pairs), default=0.0)

    @cached_property
    def grid(self) -> PrintedGrid | None:
        finite = [entry for entry in self.comparison.numerical if cmath.isfinite(entry.value)]
        return find_grid(finite, self.setup.settings.get("eps"))


@dataclass(frozen=True)
class PrintedGrid:
    """The mark of round-off in finite differences.

    A central difference is a whole number of the output's ulps divided by 2 * eps, and an ulp is a power of
    two. Where that step is coarser than the printed digits, the numerical entries visibly lie on a grid.
    """

    step: float
    eps: float
    sure_step: float  # a few values may be large multiples of a finer step than `step`

    def explains(self, pair: EntryPair) -> bool:
        """Whether the error is within a few ulps of the output, plus the rounding of x + eps."""
        return pair.error <= 3 * self.sure_step + self._drift * size(pair.n)

    def may_explain(self, pair: EntryPair) -> bool:
        """Returns a looser `explains`, for an output that is larger than the others, or that cancels."""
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


def show(value: complex) -> str:
    return f"{value:.4g}" if value.imag else f"{value.real:.4g}"


def versus(pair: EntryPair) -> str:
    return f"numerical {show(pair.n)}, analytical {show(pair.a)}"
