"""Runs the user's own test on one point."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.base import Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Rerun, Survey, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, headline, identity_of, outcome_of
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.stock.data import JudgeTrials, RunStock, TrialResult, TryCudaGraph
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Trial

_WORTH_CAPTURING = 256  # numbers in and out; below this a CUDA graph costs more than it saves


class _Batchable:
    """A fact: nothing is amiss with the op, so trials may be judged from shared Jacobians."""


def choose_batching(exam: Examination) -> Outcome:
    """Lets a sound op's trials share their Jacobians, and has a CUDA graph make the calls where that pays."""
    cost, point = exam.fact(Survey).cost, exam.point
    is_sound = exam.facts(WiderForward) and not (exam.findings or point.wrappers.pinned)
    if exam.engine != "fast" or point.by_reference or not is_sound:
        if most := cost.most_workers(for_stock=True):
            exam.workers.limit_to(most)
        return Outcome()
    pays = exam.scope.thorough and not exam.is_large and cost.inputs + cost.outputs >= _WORTH_CAPTURING
    may_try = pays and exam.on_gpu and exam.workers.isolated and point.execution.batching != "none"
    if may_try and exam.workers.ask(TryCudaGraph(point, exam.repeats_exactly), fresh=True) is True:
        return Outcome(facts=[_Batchable()], adapt=lambda point: point.executed(batching="graph"))
    return Outcome(facts=[_Batchable()])


def _by_stock(exam: Examination, point: Point, setting: Setting) -> TrialResult | Failure:
    """Has torch's own check make the trial, if that fits in memory."""
    is_fast = exam.engine == "fast"  # whoever asks for stock gets it wherever a trial can run at all
    if exam.is_large or (is_fast and not all(survey.cost.stock_fits for survey in exam.facts(Survey))):
        return TrialResult("too-large")
    slice_first = is_fast and exam.is_random and exam.repeats_exactly and not exam.point.wrappers.shielded
    return exam.workers.ask(
        RunStock(point, setting, slice_first), fresh=Premise.SAFE_MEMORY in exam.disproved
    )


def _diagnose(failure: Failure, point: Point) -> Finding:
    """Returns the finding for a trial. An exception between calls of the op is then gradcheck's, not ours."""
    found = diagnose_failure(failure, point)
    if found.verdict != "inconclusive" or failure.stage != "probe":
        return found
    summary = f"Stock {point.check} raised an exception."
    return finding("error", "exception", summary, found.evidence, point, conditions=identity_of(failure))


def run_trials(exam: Examination, point: Point, *, only_stock: bool = False) -> Outcome:
    """Returns a trial for each of the test's settings, and a finding for each that is no mere mismatch."""
    point, settings = point.wrapped(pinned=False), tuple(exam.scope.settings)
    judged: tuple[TrialResult | None, ...] = (None,) * len(settings)
    if settings and exam.facts(_Batchable) and not (only_stock or exam.is_large):
        shared = exam.workers.ask(JudgeTrials(point, settings, exam.repeats_exactly))
        # Whatever stopped the engine, stock shows what it does to each trial.
        judged = judged if isinstance(shared, Failure) else shared
    trials, findings = [], []
    for setting, known in zip(settings, judged, strict=True):
        result = known or _by_stock(exam, point, setting)
        if isinstance(result, Failure):
            findings.append(_diagnose(result, point))
            result = TrialResult(outcome_of(result), headline(result))
        elif result.outcome == "other-check":
            summary = (
                "The Jacobian matches, but the backward fails another of the checks in torch's gradcheck."
            )
            findings.append(finding("wrong-gradient", "contract", summary, [result.detail or ""], point))
        fields = {**vars(setting), **vars(result)}
        trials.append(Trial(point.check, point.dtype, seed=point.seed, params=point.params, **fields))
        if result.outcome == "timeout":
            return Outcome(findings, trials=trials, disproves={Premise.CALLABLE})
    return Outcome(findings, trials=trials)


def as_written(exam: Examination, point: Point) -> Outcome:
    """Returns the trials of the user's own test, which keeps to no convention and gives the op no copies."""
    if point.wrappers.conventions:  # so its backward raises, and RETRIALS judges the op
        bare = run_trials(exam, point.wrapped(conventions=()), only_stock=True)
        return replace(bare, findings=[found for found in bare.findings if found.verdict == "memory"])
    outcome = run_trials(exam, point)
    if not point.wrappers.shielded or outcome.disproves:
        return outcome
    bare = run_trials(exam, point.wrapped(shielded=False), only_stock=True)
    trials = list(map(_excused, bare.trials, outcome.trials))
    return replace(outcome, trials=trials, facts=[Rerun(point.seed, outcome.trials)])


def _excused(bare: Trial, on_copies: Trial) -> Trial:
    """Returns the trial on the bare op. If it fails only because the op works in place, it says so."""
    if bare.outcome in ("pass", "too-large") or on_copies.outcome != "pass":
        return bare
    detail = f"It passes when the op is given fresh copies. {bare.detail or ''}".strip()
    return replace(bare, detail=detail, passes_on_copies=True)
