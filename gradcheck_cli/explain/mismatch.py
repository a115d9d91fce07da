"""A comparison together with what the rest of the log says about it: what the rules reason from."""

from __future__ import annotations

import cmath
from dataclasses import dataclass
from functools import cached_property

from gradcheck_cli.explain.comparison import Comparison, EntryPair, size
from gradcheck_cli.explain.failure import LoggedSetup
from gradcheck_cli.explain.grid import PrintedGrid, find_grid
from gradcheck_cli.plans.plan import Setting

WIDE_DTYPES = ("float64", "complex128")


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


def show(value: complex) -> str:
    return f"{value:.4g}" if value.imag else f"{value.real:.4g}"


def versus(pair: EntryPair) -> str:
    return f"numerical {show(pair.n)}, analytical {show(pair.a)}"
