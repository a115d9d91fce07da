"""Asks for repeats, and for the follow-ups that tell why they differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import Confirmed, Survey, Unexplained, WiderForward
from gradcheck_cli.checks.failures import diagnose_plain_call
from gradcheck_cli.checks.findings import another_reason
from gradcheck_cli.checks.repeatability.data import FindOrigin, Origin, Repeat, Repeats
from gradcheck_cli.checks.repeatability.judge import Variation, needs_pinning, not_seen_again
from gradcheck_cli.checks.repeatability.script import repeats_experiment
from gradcheck_cli.checks.repeatability.state import seek_state
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Trial

_RUNS = 24
_RUNS_ON_LATER_SEEDS = 6
_RUNS_WHEN_LARGE = 3
_RUNS_FOR_A_RARE_DIFFERENCE = 300
_PINNED = "The op draws random numbers, so it was checked with its generators reset before each call."


def _origin(exam: Examination, point: Point) -> Origin | None:
    reply = exam.workers.ask(FindOrigin(point))
    return None if isinstance(reply, Failure) else reply


def _repeat(exam: Examination) -> Outcome:
    """Repeats calls on the first seeds, and tells later checks whether to pin generators and use threads."""
    findings, repeated = [], []
    for index, point in enumerate(exam.probed_points()):
        runs = _RUNS_WHEN_LARGE if exam.is_large else _RUNS_ON_LATER_SEEDS if index else _RUNS
        reply = exam.workers.ask(Repeat(point, runs, persist=not index and exam.scope.thorough))
        if isinstance(reply, Failure):
            findings.append(diagnose_plain_call(reply, point))
        else:
            repeated.append(reply)
    if not repeated:
        return Outcome(findings, disproves={Premise.RUNS})
    pinned = any(map(needs_pinning, repeated))
    # Threads that wait for each other are slow beside other work, so they need a reason.
    threaded = exam.fact(Survey).cost.repays_threads or any(r.threads_matter or r.pinned for r in repeated)
    return Outcome(
        findings, facts=repeated, adapt=lambda point: point.wrapped(pinned=pinned).executed(threaded=threaded)
    )


def _classify(exam: Examination) -> Outcome:
    """Says how the repeats differ, now that the op's arithmetic is known."""
    arithmetic = exam.fact(WiderForward).arithmetic
    variations = [Variation(repeats, arithmetic) for repeats in exam.facts(Repeats)]
    return Outcome(facts=[*variations, *(kind for variation in variations for kind in variation.kinds)])


def _seek_defect(exam: Examination, seen: Sequence[Variation], *, thorough: bool) -> Outcome:
    """Returns a race or state, if the repeats show one. `thorough` seeks state even where they agree."""
    unexplained = [variation for variation in seen if variation.unexplained]
    variation = max(unexplained, key=lambda v: v.size(v.unexplained) == "gross", default=seen[0])
    point, state = variation.point.wrapped(pinned=exam.point.wrappers.pinned), Outcome()
    if exam.workers.isolated and (unexplained or thorough):
        repeats = _RUNS if unexplained and not exam.is_large else 1
        state = seek_state(exam, point, variation.rounding, repeats)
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
    variation = Variation(repeats, exam.fact(WiderForward).arithmetic)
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
            return Outcome(notes=[another_reason(random.randomness())])
        return Outcome(notes=[another_reason(reordered.reordering())] if reordered and unrepeatable else [])
    notes = []
    if reordered:
        notes = [f"Its sums reorder from run to run, which is harmless. {reordered.reordering().evidence[0]}"]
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
VARIATION = Check("repeats", _classify, needs=[Repeats, WiderForward])
REPEATABILITY = Check(
    "repeatability",
    _judge,
    needs=[Variation],
    schedule=Schedule.BESIDE_PREVIOUS,
    experiment=repeats_experiment,
)
VARYING_TRIALS = Check("failing trials", _explain_trials, explains_trials=True)
