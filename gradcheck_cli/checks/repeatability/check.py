"""Asks for repeats, and for the follow-ups that tell why they differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import Confirmed, Survey, Unexplained, WiderForward
from gradcheck_cli.checks.failures import diagnose_plain_call, headline
from gradcheck_cli.checks.findings import another_reason
from gradcheck_cli.checks.repeatability.data import FindOrigin, Origin, Repeat, Repeated, Trace
from gradcheck_cli.checks.repeatability.judge import (
    Traces,
    Variation,
    needs_pinning,
    not_seen_again,
    state_across_processes,
    traces_differ,
)
from gradcheck_cli.checks.repeatability.script import repeats_experiment
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Obligation, Status, Trial
from gradcheck_cli.rounding.formats import Format

_RUNS = 24
_RUNS_ON_LATER_SEEDS = 6
_RUNS_WHEN_LARGE = 3
_RUNS_FOR_A_RARE_DIFFERENCE = 300
_PINNED = "The op draws random numbers, so it was checked with its generators reset before each call."


def _origin(exam: Examination, point: Point) -> Origin | None:
    reply = exam.workers.ask(FindOrigin(point))
    return None if isinstance(reply, Failure) else reply


def _repeat(exam: Examination) -> Outcome:
    findings, repeated = [], []
    for index, point in enumerate(exam.probed_points()):
        runs = _RUNS_WHEN_LARGE if exam.is_large else _RUNS_ON_LATER_SEEDS if index else _RUNS
        reply = exam.workers.ask(Repeat(point, runs, persist=not index and exam.scope.thorough))
        if isinstance(reply, Failure):
            findings.append(diagnose_plain_call(reply, point))
        else:
            repeated.append(Repeated(point, reply))
    if not repeated:
        return Outcome(findings, disproves={Premise.RUNS})
    pinned = any(needs_pinning(each.repeats) for each in repeated)
    # Threads that wait for each other are slow beside other work, so they need a reason.
    threaded = exam.fact(Survey).cost.repays_threads or any(
        each.repeats.threads_matter or each.repeats.pinned for each in repeated
    )
    return Outcome(
        findings, facts=repeated, adapt=lambda point: point.wrapped(pinned=pinned).executed(threaded=threaded)
    )


def _classify(exam: Examination) -> Outcome:
    """Says how the repeats differ, now that the op's arithmetic is known."""
    arithmetic = exam.fact(WiderForward).arithmetic
    variations = [Variation(each.point, each.repeats, arithmetic) for each in exam.facts(Repeated)]
    return Outcome(facts=[*variations, *(kind for variation in variations for kind in variation.kinds)])


def _trace(exam: Examination, point: Point, repeats: int) -> Traces | Failure:
    requests = Trace(point, "AB" + "A" * repeats), Trace(point, "BA")
    ask = partial(exam.workers.ask, fresh=True)
    a_first, b_first = map(ask, requests) if exam.is_large else exam.workers.map(ask, requests)
    if isinstance(a_first, Failure):
        return a_first
    return b_first if isinstance(b_first, Failure) else Traces(a_first, b_first)


def _seek_state(exam: Examination, point: Point, rounding: Format, repeats: int) -> Outcome:
    """Calls the op in fresh processes. State gives the same differences in each, and a race does not."""
    if isinstance(traces := _trace(exam, point, repeats), Failure):
        return _state_not_sought(traces)
    if not traces_differ(traces, rounding):
        return Outcome()
    if isinstance(rerun := _trace(exam, point, repeats), Failure):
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


def _seek_defect(exam: Examination, seen: Sequence[Variation], *, thorough: bool) -> Outcome:
    """Returns a race or state, if the repeats show one. `thorough` seeks state even where they agree."""
    unexplained = [variation for variation in seen if variation.unexplained]
    variation = max(unexplained, key=lambda v: v.size(v.unexplained) == "gross", default=seen[0])
    point, state = variation.point.wrapped(pinned=exam.point.wrappers.pinned), Outcome()
    if exam.workers.isolated and (unexplained or thorough):
        repeats = _RUNS if unexplained and not exam.is_large else 1
        state = _seek_state(exam, point, variation.rounding, repeats)
    if state.findings:
        return state
    if unexplained:
        traced = exam.workers.isolated and not state.obligations
        origin = None if exam.is_large else _origin(exam, point)
        return replace(state, findings=[variation.race(origin, traced=traced)])
    found = [variation.state_within_process() for variation in seen]
    if not any(variation.repeats.forward_varies for variation in seen):
        found += [variation.random_backward() for variation in seen]
    return replace(state, findings=list(filter(None, found))[:1])


def _judge(exam: Examination) -> Outcome:
    outcome = _seek_defect(exam, exam.facts(Variation), thorough=exam.scope.thorough)
    return replace(outcome, disproves={Premise.HAS_JACOBIAN, Premise.REPEATS} if outcome.findings else set())


def _seek_rare_difference(exam: Examination, trial: Trial) -> Outcome:
    """Repeats the op for much longer, on the seed of a trial whose two backward passes differed."""
    point = exam.at(trial.seed).executed(threaded=True)
    doubt = not_seen_again(point, trial)
    if isinstance(repeats := exam.workers.ask(Repeat(point, _RUNS_FOR_A_RARE_DIFFERENCE)), Failure):
        return Outcome([doubt])
    variation = Variation(point, repeats, exam.fact(WiderForward).arithmetic)
    if variation.reorders:
        return Outcome([variation.reordering(_origin(exam, point))], facts=variation.kinds)
    return Outcome(_seek_defect(exam, [variation], thorough=False).findings or [doubt])


def _explain_trials(exam: Examination) -> Outcome:
    """Explains the trials that still fail for no known reason. One that stays so is inconclusive."""
    failed = [trial for fact in exam.facts(Unexplained) for trial in fact.trials]
    unrepeatable = [trial for trial in failed if trial.outcome == "not-reentrant"]
    random = next((each for each in exam.facts(Variation) if each.is_random), None)
    reordered = next((each for each in exam.facts(Variation) if each.reorders), None)
    if not exam.facts(Confirmed):  # a defect rules out a harmless finding
        if random and failed:
            return Outcome(notes=[another_reason(random.randomness(None))])
        return Outcome(
            notes=[another_reason(reordered.reordering(None))] if reordered and unrepeatable else []
        )
    notes = (
        [f"Its sums reorder from run to run, which is harmless. {reordered.reordering(None).evidence[0]}"]
        if reordered
        else []
    )
    if not failed:
        return Outcome(notes=[_PINNED, *notes] if random else notes)
    if random:
        return Outcome([random.randomness(_origin(exam, random.point))], notes)
    if reordered:  # which can also tip a close entry one way in the trial, and the other way in the probe
        return Outcome([reordered.reordering(_origin(exam, reordered.point))])
    outcome = _seek_rare_difference(exam, unrepeatable[0]) if unrepeatable else Outcome()
    doubts = [not_seen_again(exam.at(trial.seed), trial) for trial in failed if trial.outcome == "mismatch"]
    return replace(outcome, findings=[*outcome.findings, *doubts[:1]])


REPEATS = Check(
    "repeats", _repeat, {Premise.RUNS, Premise.SAFE_MEMORY}, [Survey], schedule=Schedule.BESIDE_PREVIOUS
)
VARIATION = Check("repeats", _classify, needs=[Repeated, WiderForward])
REPEATABILITY = Check(
    "repeatability",
    _judge,
    needs=[Variation],
    schedule=Schedule.BESIDE_PREVIOUS,
    experiment=repeats_experiment,
)
VARYING_TRIALS = Check("failing trials", _explain_trials, explains_trials=True)
