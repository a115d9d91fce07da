"""Runs the user's own test on one point."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination, Outcome, Premise
from gradcheck_cli.checks.facts import OnCopies
from gradcheck_cli.checks.failures import diagnose_trial_failure, headline, outcome_of
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.stock.data import (
    Dissected,
    JudgeTrials,
    Masking,
    Retried,
    RunStock,
    TrialMethod,
    TrialResult,
)
from gradcheck_cli.isolation.crew import Workers
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Trial


def run_trials(workers: Workers, point: Point, settings: Sequence[Setting], method: TrialMethod) -> Outcome:
    known: Sequence[TrialResult | None] = [None] * len(settings)
    if method.engine and settings:
        judged = workers.ask(JudgeTrials(point, tuple(settings), method.repeats_exactly))
        # Whatever stopped the engine, stock shows what it does to each trial.
        known = known if isinstance(judged, Failure) else judged
    trials, findings = [], []
    for setting, result in zip(settings, known, strict=True):
        reply: TrialResult | Failure = result or TrialResult("too-large")
        if not result and method.stock_fits:
            reply = workers.ask(RunStock(point, setting), fresh=method.fresh)
        if isinstance(reply, Failure):
            findings.append(diagnose_trial_failure(reply, point))
            reply = TrialResult(outcome_of(reply), headline(reply))
        elif reply.outcome == "other-check":
            summary = "The Jacobian matches, but the backward fails another of stock gradcheck's checks."
            findings.append(finding("wrong-gradient", "contract", summary, [reply.detail or ""], point))
        fields = {**vars(setting), **vars(reply)}
        trials.append(Trial(point.check, point.dtype, seed=point.seed, params=point.params, **fields))
        if reply.outcome == "timeout":
            return Outcome(findings, trials=trials, disproves={Premise.CALLABLE})
    return Outcome(findings, trials=trials)


def _is_surrogate(allowed: Finding) -> bool:
    is_value = (allowed.verdict, allowed.cause, allowed.mode) == ("wrong-gradient", "value", None)
    return is_value and allowed.rule != "stop-gradient"


def failed_trials(exam: Examination) -> list[Trial]:
    """Returns those that a fault of the test itself could explain."""
    if exam.point.by_reference or any(map(_is_surrogate, exam.allowed)):
        return []
    reruns: Sequence[Masking | OnCopies] = exam.facts(Masking) or exam.facts(OnCopies)
    trials = [trial for rerun in reruns for trial in rerun.trials] or exam.trials
    for retried in exam.facts(Retried):
        trials = [*(trial for trial in trials if trial.seed != retried.point.seed), *retried.trials]
    return [trial for trial in trials if trial.outcome in ("mismatch", "not-reentrant")]


def dissected_failures(exam: Examination) -> list[Dissected]:
    """Returns the anatomies of `failed_trials`."""
    retried = {each.point.seed for each in exam.facts(Retried)}
    return [d for d in exam.facts(Dissected) if d.point.wrappers.conventions or d.point.seed not in retried]
