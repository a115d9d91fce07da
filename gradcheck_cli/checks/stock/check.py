"""The rows of the user's own test: how to run it, what it says, and why it fails."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import HeldTo, Rerun, Survey, WiderForward
from gradcheck_cli.checks.stock.explanation import dissect_failures, explain_failures
from gradcheck_cli.checks.stock.fix import find_fix
from gradcheck_cli.checks.stock.masking import with_masking
from gradcheck_cli.checks.stock.script import stock_experiment
from gradcheck_cli.checks.stock.trials import as_written, choose_batching, run_trials
from gradcheck_cli.results.model import NOT_TRIED


def _run(exam: Examination) -> Outcome:
    return with_masking(exam) if exam.point.sparse else as_written(exam, exam.point)


def _retry(exam: Examination) -> Outcome:
    """Runs the trials again within the conventions that the gradient rests on."""
    point = exam.fact(HeldTo).point.wrapped(frozen=exam.point.wrappers.frozen)
    outcome = run_trials(exam, point)
    retried = Outcome(outcome.findings, facts=[Rerun(point.seed, outcome.trials, within_conventions=True)])
    exam = replace(exam.after(retried), point=point)
    if exam.is_random or not exam.failed_trials:
        return retried
    return replace(retried, facts=[*retried.facts, *dissect_failures(exam).facts])


BATCHING = Check("batching", choose_batching, needs=[Survey])
TRIALS = Check(
    "trials",
    _run,
    {Premise.CALLABLE},
    is_wanted=lambda exam: not exam.point.by_reference,
    schedule=Schedule.EACH_SEED,
    runs_trials=True,
)
DISSECTION = Check(
    "trials",
    dissect_failures,
    {Premise.HAS_JACOBIAN, Premise.UNREFUTED},
    [WiderForward],
    lambda exam: bool(exam.failed_trials) and not (exam.is_random or exam.point.wrappers.conventions),
    Schedule.EACH_SEED,
)
RETRIALS = Check(
    "trials",
    _retry,
    {Premise.HAS_JACOBIAN, Premise.UNREFUTED},
    [HeldTo],
    lambda exam: any(trial.outcome not in ("pass", *NOT_TRIED) for trial in exam.trials),
    Schedule.EACH_SEED,
)
EXPLANATION = Check(
    "failing trials", explain_failures, fix=find_fix, experiment=stock_experiment, explains_trials=True
)
