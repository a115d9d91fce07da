"""Chooses tolerances that will keep holding and still catch errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradcheck_cli.checks.calibration import PLANTED_ERRORS
from gradcheck_cli.checks.stock.data import HEADROOM, Margin
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.phrases import round_down, round_up

GOOD_DETECTION = 0.05
AMPLE_DETECTION = 0.01  # no setting is preferred for catching less than this
_TORCH_DEFAULTS = Setting()
_USUAL_NONDET_TOL = 1e-12
_ATOLS_PER_NONDET_TOL = 100  # a tiny gradient gets a nondet_tol well below its atol


@dataclass(frozen=True)
class Proposal:
    """A way to run the test, and how well it has done."""

    dtype: str
    clearance: float = 0.0  # how far the inputs are moved off any kink
    setting: Setting = _TORCH_DEFAULTS
    detects: float = math.inf  # the smallest planted error that it catches on every seed, if any
    passed: int = 0
    tried: int = 0

    @property
    def always_passed(self) -> bool:
        return self.passed == self.tried

    def margins_among(self, measured: Sequence[Margin]) -> list[Margin]:
        return [each for each in measured if (each.eps, each.rtol) == (self.setting.eps, self.setting.rtol)]

    def rated(self, measured: Sequence[Margin]) -> Proposal:
        """Returns it with `detects`. One that only passes by covering a steady error catches none."""
        margins, atol = self.margins_among(measured), self.setting.atol
        if all(each.is_steady and each.error for each in margins):
            return replace(self, detects=math.inf)
        caught = (error for error in PLANTED_ERRORS if _caught_under(margins, error) > atol)
        return replace(self, detects=next(caught, math.inf))

    def widened(self, measured: Sequence[Margin]) -> Proposal:
        """Returns it with an atol and a nondet_tol that cover every seed, and are no tighter than before."""
        margins, old = self.margins_among(measured), self.setting
        familiar = _TORCH_DEFAULTS.atol
        if any(each.largest for each in margins):  # torch's own atol would be blind to a small gradient
            familiar = min(familiar, round_down(_caught_under(margins, AMPLE_DETECTION) / 2))
        atol = max(old.atol, familiar, *(round_up(HEADROOM * each.error) for each in margins))
        nondet_tol = old.nondet_tol
        if spreads := [each.spread for each in margins if each.spread is not None]:
            usual = min(_USUAL_NONDET_TOL, atol / _ATOLS_PER_NONDET_TOL)
            nondet_tol = max(nondet_tol, usual, round_up(HEADROOM * max(spreads)))
        return replace(self, setting=replace(old, atol=atol, nondet_tol=nondet_tol)).rated(measured)


def _caught_under(margins: Sequence[Margin], error: float) -> float:
    """Returns the atol below which this planted error fails the test on every seed."""
    return min((each.planted[error] for each in margins if each.planted), default=0.0)


def best_setting(candidate: Proposal, measured: Sequence[Margin]) -> Proposal:
    """Returns the one that catches the smallest error; among those that catch 1%, the first measured."""
    strictest = dict.fromkeys(Setting(each.eps, 0.0, each.rtol) for each in measured)
    proposals = (replace(candidate, setting=setting).widened(measured) for setting in strictest)
    return min(proposals, key=lambda proposal: max(proposal.detects, AMPLE_DETECTION))
