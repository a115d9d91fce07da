"""Chooses tolerances that will keep holding and still catch errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradcheck_cli.checks.calibration import PLANTED_ERRORS
from gradcheck_cli.checks.stock.data import HEADROOM, Margin, Margins
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.phrases import round_down, round_up
from gradcheck_cli.rounding.formats import Format

GOOD_DETECTION = 0.05
AMPLE_DETECTION = 0.01  # no setting is preferred for catching less than this
_AMPLE = PLANTED_ERRORS.index(AMPLE_DETECTION)
_USUAL_NONDET_TOL = 1e-12
_ATOLS_PER_NONDET_TOL = 100  # a tiny gradient gets a nondet_tol well below its atol


@dataclass(frozen=True)
class Proposal:
    setting: Setting
    detects: float  # infinite if even the largest planted error gets through
    passed: int = 0
    tried: int = 0

    @property
    def always_passed(self) -> bool:
        return self.passed == self.tried


def _margins_of(measured: Sequence[Margins], eps: float, rtol: float) -> list[Margin]:
    return [
        margin for seed in measured for margin in seed.margins if (margin.eps, margin.rtol) == (eps, rtol)
    ]


def _caught_under(margins: Sequence[Margin]) -> list[float]:
    planted = [margin.planted for margin in margins if margin.planted] or [(0.0,) * len(PLANTED_ERRORS)]
    return [min(column) for column in zip(*planted, strict=True)]


def detection(measured: Sequence[Margins], setting: Setting) -> float:
    """Returns the smallest planted error that a setting catches on every seed.

    One that only passes by covering an error which is steady across steps and seeds catches none.
    """
    margins = _margins_of(measured, setting.eps, setting.rtol)
    if all(margin.steady and margin.error for margin in margins):
        return math.inf
    limits = zip(PLANTED_ERRORS, _caught_under(margins), strict=True)
    return next((size for size, limit in limits if limit > setting.atol), math.inf)


def propose(
    measured: Sequence[Margins],
    eps: float,
    rtol: float,
    rounding: Format,
    *,
    repeats_exactly: bool,
    least: Setting | None = None,
) -> Proposal:
    """Returns the setting with this eps and rtol that covers every seed, and is no tighter than `least`."""
    margins = _margins_of(measured, eps, rtol)
    caught_under = _caught_under(margins)
    largest = max(seed.largest for seed in measured)
    # Torch's own atol is the familiar one, unless the gradient is so small that it would blind the check.
    familiar = min(Setting().atol, round_down(caught_under[_AMPLE] / 2)) if largest else Setting().atol
    atol = max(
        round_up(HEADROOM * max(margin.error for margin in margins)), familiar, least.atol if least else 0.0
    )
    nondet_tol = 0.0
    if not repeats_exactly:
        spread = max(rounding.eps * largest, *(seed.spread for seed in measured))
        nondet_tol = max(
            round_up(HEADROOM * spread),
            min(_USUAL_NONDET_TOL, atol / _ATOLS_PER_NONDET_TOL),
            least.nondet_tol if least else 0.0,
        )
    setting = Setting(eps, atol, rtol, nondet_tol)
    return Proposal(setting, detection(measured, setting))


def best_proposal(measured: Sequence[Margins], rounding: Format, *, repeats_exactly: bool) -> Proposal:
    """Returns the one that catches the smallest error; among those that catch 1%, the first measured."""
    choices = dict.fromkeys((margin.eps, margin.rtol) for seed in measured for margin in seed.margins)
    proposals = [
        propose(measured, eps, rtol, rounding, repeats_exactly=repeats_exactly) for eps, rtol in choices
    ]
    return min(proposals, key=lambda proposal: max(proposal.detects, AMPLE_DETECTION))
