"""Asks for repeats, and for the follow-ups that tell why they differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import Survey, WiderForward
from gradcheck_cli.checks.failures import diagnose_plain_call, headline
from gradcheck_cli.checks.repeatability.data import FindOrigin, Origin, Repeat, Repeated, Trace
from gradcheck_cli.checks.repeatability.judge import (
    Traces,
    Variation,
    needs_pinning,
    state_across_processes,
    traces_differ,
    variations,
)
from gradcheck_cli.checks.repeatability.script import repeats_experiment
from gradcheck_cli.checks.survey.check import is_large, probed_points
from gradcheck_cli.isolation.crew import Workers
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.rounding.formats import Format

_RUNS = 24
_RUNS_ON_LATER_SEEDS = 6
_RUNS_WHEN_LARGE = 3
_TRACES = 2  # each in a process that has never called the op


def origin_of(workers: Workers, point: Point) -> Origin | None:
    reply = workers.ask(FindOrigin(point))
    return None if isinstance(reply, Failure) else reply


def _trace(workers: Workers, point: Point, repeats: int, large: bool) -> Traces | Failure:
    requests = Trace(point, "AB" + "A" * repeats), Trace(point, "BA")
    ask = partial(workers.ask, fresh=True)
    a_first, b_first = map(ask, requests) if large else workers.map(ask, requests)
    if isinstance(a_first, Failure):
        return a_first
    return b_first if isinstance(b_first, Failure) else Traces(a_first, b_first)


def _state(workers: Workers, point: Point, rounding: Format, repeats: int, large: bool) -> Outcome:
    traces = _trace(workers, point, repeats, large)
    if isinstance(traces, Failure):
        return _state_not_sought(traces)
    if not traces_differ(traces, rounding):
        return Outcome()
    if isinstance(rerun := _trace(workers, point, repeats, large), Failure):
        return _state_not_sought(rerun)
    found = state_across_processes(point, traces, rerun, rounding)
    return Outcome([found] if found else [])


def _state_not_sought(failure: Failure) -> Outcome:
    if failure.is_ours:
        status, why = Status.OUR_BUG, "gradcheck-doctor itself failed"
    elif failure.stage != "load" and not failure.spoils_worker:  # it has run on the inputs as given
        status, why = Status.NOT_APPLICABLE, "the op does not take the other inputs that this needs"
    else:
        status, why = Status.FAILED, "the op failed in a fresh process"
    return Outcome(
        obligations=[Obligation("state from earlier calls", status, f"{why}: {headline(failure)}")]
    )


def find_defects(
    workers: Workers, seen: Sequence[Variation], *, pinned: bool, thorough: bool, large: bool
) -> list[Finding]:
    """Returns a race or state, if the repeats show one. `thorough` also seeks state in fresh processes."""
    return list(_weigh(workers, seen, pinned=pinned, thorough=thorough, large=large).findings)


def _weigh(
    workers: Workers, seen: Sequence[Variation], *, pinned: bool, thorough: bool, large: bool
) -> Outcome:
    unexplained = [variation for variation in seen if variation.unexplained]
    variation = max(unexplained, key=lambda v: v.size(v.unexplained) == "gross", default=seen[0])
    point, state = variation.point.wrapped(pinned=pinned), Outcome()
    if workers.isolated and (unexplained or thorough):
        state = _state(workers, point, variation.rounding, _RUNS if unexplained and not large else 1, large)
    if state.findings:
        return state
    if unexplained:
        traced = workers.isolated and not state.obligations
        return replace(
            state, findings=[variation.race(None if large else origin_of(workers, point), traced=traced)]
        )
    found = [variation.state_within_process() for variation in seen]
    if not any(variation.repeats.forward_varies for variation in seen):
        found += [variation.random_backward() for variation in seen]
    return replace(state, findings=list(filter(None, found))[:1])


def _repeat(exam: Examination) -> Outcome:
    large, findings, repeated = is_large(exam), [], []
    for index, point in enumerate(probed_points(exam)):
        runs = _RUNS_WHEN_LARGE if large else _RUNS_ON_LATER_SEEDS if index else _RUNS
        reply = exam.workers.ask(Repeat(point, runs, persist=not index and exam.scope.thorough))
        if isinstance(reply, Failure):
            findings.append(diagnose_plain_call(reply, point))
        else:
            repeated.append(Repeated(point, reply))
    if not repeated:
        return Outcome(findings, disproves={Premise.RUNS})
    if exam.on_gpu and exam.scope.thorough and not exam.fact(Survey).configures_driver:
        exam.workers.hire_ahead(_TRACES)
    pinned = any(needs_pinning(each.repeats) for each in repeated)
    # Threads that wait for each other are slow beside other work, so they need a reason.
    threaded = exam.fact(Survey).cost.repays_threads or any(
        each.repeats.threads_matter or each.repeats.pinned for each in repeated
    )
    return Outcome(
        findings, facts=repeated, adapt=lambda point: point.wrapped(pinned=pinned).executed(threaded=threaded)
    )


def _judge(exam: Examination) -> Outcome:
    outcome = _weigh(
        exam.workers,
        variations(exam),
        pinned=exam.point.wrappers.pinned,
        thorough=exam.scope.thorough,
        large=is_large(exam),
    )
    return replace(outcome, disproves={Premise.HAS_JACOBIAN, Premise.REPEATS} if outcome.findings else set())


REPEATS = Check(
    "repeats", _repeat, {Premise.RUNS, Premise.SAFE_MEMORY}, [Survey], schedule=Schedule.BESIDE_PREVIOUS
)
REPEATABILITY = Check(
    "repeatability",
    _judge,
    needs=[Repeated, WiderForward],
    schedule=Schedule.BESIDE_PREVIOUS,
    experiment=repeats_experiment,
)
