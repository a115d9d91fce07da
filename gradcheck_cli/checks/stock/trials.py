"""Runs the user's own test on one point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Outcome, Premise
from gradcheck_cli.checks.failures import diagnose_trial_failure, headline, outcome_of
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.stock.data import (
    JudgeTrials,
    RunStock,
    TrialMethod,
    TrialResult,
)
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.op_workers import Workers
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Trial

_PASSES_ON_COPIES = "It passes when the op is given fresh copies."


def run_trials(workers: Workers, point: Point, settings: Sequence[Setting], method: TrialMethod) -> Outcome:
    """Returns a trial for each setting, and a finding for each that ends in no mere mismatch."""
    known: Sequence[TrialResult | None] = [None] * len(settings)
    if method.engine and settings:
        judged = workers.ask(JudgeTrials(point, tuple(settings), method.repeats_exactly))
        # Whatever stopped the engine, stock shows what it does to each trial.
        known = known if isinstance(judged, Failure) else judged
    trials, findings = [], []
    for setting, result in zip(settings, known, strict=True):
        reply: TrialResult | Failure = result or TrialResult("too-large")
        if not result and method.stock_fits:
            reply = workers.ask(RunStock(point, setting, method.slice_first), fresh=method.fresh)
        if isinstance(reply, Failure):
            findings.append(diagnose_trial_failure(reply, point))
            reply = TrialResult(outcome_of(reply), headline(reply))
        elif reply.outcome == "other-check":
            summary = (
                "The Jacobian matches, but the backward fails another of the checks in torch's gradcheck."
            )
            findings.append(finding("wrong-gradient", "contract", summary, [reply.detail or ""], point))
        fields = {**vars(setting), **vars(reply)}
        trials.append(Trial(point.check, point.dtype, seed=point.seed, params=point.params, **fields))
        if reply.outcome == "timeout":
            return Outcome(findings, trials=trials, disproves={Premise.CALLABLE})
    return Outcome(findings, trials=trials)


def with_excuses(bare: Sequence[Trial], on_copies: Sequence[Trial]) -> list[Trial]:
    """Returns the trials on the bare op. Those that fail only because the op works in place say so."""
    return [
        replace(own, detail=" ".join(filter(None, (_PASSES_ON_COPIES, own.detail))), passes_on_copies=True)
        if own.outcome not in ("pass", "too-large") and other.outcome == "pass"
        else own
        for own, other in zip(bare, on_copies, strict=False)
    ]
