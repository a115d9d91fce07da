"""The rows of the user's own test: how to run it, what it says, and why it fails."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import HeldTo, Rerun, Survey, Suspect, WiderForward
from gradcheck_cli.checks.stock.data import (
    Batchable,
    Dissected,
    DissectFailures,
    TrialMethod,
    TryCudaGraph,
)
from gradcheck_cli.checks.stock.explanation import ask_carefully, explain_failures
from gradcheck_cli.checks.stock.fix import find_fix
from gradcheck_cli.checks.stock.masking import with_masking
from gradcheck_cli.checks.stock.script import stock_experiment
from gradcheck_cli.checks.stock.trials import run_trials, with_excuses
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import NOT_TRIED

_WORTH_CAPTURING = 256  # numbers in and out; below this a CUDA graph costs more than it saves


def _choose_batching(exam: Examination) -> Outcome:
    """Lets trials share their Jacobians, and on a GPU has a CUDA graph make the calls where that pays."""
    cost, point = exam.fact(Survey).cost, exam.point
    pays = exam.scope.thorough and not exam.is_large and cost.inputs + cost.outputs >= _WORTH_CAPTURING
    may_try = pays and exam.on_gpu and exam.workers.isolated and point.execution.batching != "none"
    if may_try and exam.workers.ask(TryCudaGraph(point, exam.repeats_exactly), fresh=True) is True:
        return Outcome(facts=[Batchable()], adapt=lambda point: point.executed(batching="graph"))
    return Outcome(facts=[Batchable()])


def _make_room(exam: Examination) -> Outcome:
    if most := exam.fact(Survey).cost.most_workers(for_stock=True):
        exam.workers.limit_to(most)
    return Outcome()


def _trials(exam: Examination, point: Point, *, may_share: bool = True) -> Outcome:
    """Runs the test's settings at the point. Without `may_share`, torch's gradcheck itself runs each."""
    is_fast = exam.engine == "fast"
    # Whoever asks for stock gets it wherever a trial can run at all.
    fits = not is_fast or all(survey.cost.stock_fits for survey in exam.facts(Survey))
    method = TrialMethod(
        engine=may_share and bool(exam.facts(Batchable)) and not exam.is_large,
        repeats_exactly=exam.repeats_exactly,
        fresh=Premise.SAFE_MEMORY in exam.disproved,
        stock_fits=fits and not exam.is_large,
        slice_first=is_fast and exam.is_random and exam.repeats_exactly and not exam.point.wrappers.shielded,
    )
    return run_trials(exam.workers, point.wrapped(pinned=False), exam.scope.settings, method)


def _as_written(exam: Examination, point: Point) -> Outcome:
    """Returns the trials of the user's own test, which keeps to no convention and gives the op no copies."""
    if point.wrappers.conventions:  # so its backward raises, and RETRIALS judges the op
        bare = _trials(exam, point.wrapped(conventions=()), may_share=False)
        return replace(bare, findings=[found for found in bare.findings if found.verdict == "memory"])
    outcome = _trials(exam, point)
    if not point.wrappers.shielded or outcome.disproves:
        return outcome
    # Only what fails on copies too needs a reason.
    bare = _trials(exam, point.wrapped(shielded=False), may_share=False)
    trials = with_excuses(bare.trials, outcome.trials)
    return replace(outcome, trials=trials, facts=[Rerun(point.seed, outcome.trials)])


def _run_trials(exam: Examination) -> Outcome:
    run = partial(_as_written, exam)
    return with_masking(exam, run) if exam.point.sparse else run(exam.point)


def _dissect(exam: Examination) -> Outcome:
    """Splits the error of each failing trial's worst entry into rounding, curvature and kinks."""
    failed = tuple(map(Setting.of, exam.failed_trials))
    request = DissectFailures(exam.point, failed, exam.fact(WiderForward).arithmetic)
    anatomies = ask_carefully(exam, request) or ()
    suspects = dict.fromkeys(Suspect(anatomy.coordinate, anatomy.output) for anatomy in anatomies)
    return Outcome(facts=[*(Dissected(exam.point, anatomy) for anatomy in anatomies), *suspects])


def _retry(exam: Examination) -> Outcome:
    """Runs the trials again within the conventions that the gradient rests on."""
    point = exam.fact(HeldTo).point.wrapped(frozen=exam.point.wrappers.frozen)
    outcome = _trials(exam, point)
    retried = Outcome(outcome.findings, facts=[Rerun(point.seed, outcome.trials, within_conventions=True)])
    exam = replace(exam.after(retried), point=point)
    if exam.is_random or not exam.failed_trials:
        return retried
    return replace(retried, facts=[*retried.facts, *_dissect(exam).facts])


BATCHING = Check(
    "batching",
    _choose_batching,
    needs=[WiderForward],
    applies=lambda exam: (
        exam.engine == "fast" and not (exam.findings or exam.point.wrappers.pinned or exam.point.by_reference)
    ),
    schedule=Schedule.BESIDE_PREVIOUS,
)
ROOM_FOR_STOCK = Check("batching", _make_room, needs=[Survey], applies=lambda exam: not exam.facts(Batchable))
TRIALS = Check(
    "trials",
    _run_trials,
    {Premise.CALLABLE},
    is_wanted=lambda exam: not exam.point.by_reference,
    schedule=Schedule.EACH_SEED,
    runs_trials=True,
)
DISSECTION = Check(
    "trials",
    _dissect,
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
