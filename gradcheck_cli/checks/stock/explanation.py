"""Finds the reason for each failing trial. With the gradient confirmed, one with none is inconclusive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradcheck_cli.checks.base import Examination, Outcome
from gradcheck_cli.checks.derivative.conventions import convention_finding
from gradcheck_cli.checks.derivative.data import Measured
from gradcheck_cli.checks.facts import Confirmed, HeldTo, WiderForward
from gradcheck_cli.checks.findings import another_reason, finding
from gradcheck_cli.checks.repeatability.check import find_defects, origin_of
from gradcheck_cli.checks.repeatability.data import Repeat, Repeated
from gradcheck_cli.checks.repeatability.judge import Variation, randomness_in, reordering_in
from gradcheck_cli.checks.stock.data import MeasureStepCurve, Retried
from gradcheck_cli.checks.stock.judge import diagnose_anatomies, narrowing
from gradcheck_cli.checks.stock.masking import diagnose_masking
from gradcheck_cli.checks.stock.trials import dissected_failures, failed_trials
from gradcheck_cli.isolation.messages import Failure, Reply, Request
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Trial

_RUNS_FOR_A_RARE_DIFFERENCE = 300


def ask_carefully(exam: Examination, request: Request[Reply]) -> Reply | None:
    """Asks, and again with short steps if the op does not survive long ones."""
    asked: Any = request
    for attempt in (request, replace(asked, point=asked.point.executed(short_steps=True))):
        reply = exam.workers.ask(attempt)
        if not isinstance(reply, Failure):
            return reply
    return None


def _unexplained(exam: Examination, trial: Trial) -> Finding:
    summary = f"A trial ended in {trial.outcome}, and no probe could make that happen again."
    evidence = ["That may be a rare race. More repeats, or larger inputs, would show it."]
    return finding("inconclusive", None, summary, evidence, exam.at(trial.seed))


def _not_reentrant(exam: Examination, trial: Trial) -> Outcome:
    variation, facts = reordering_in(exam), []
    if variation is None:
        point = exam.at(trial.seed).executed(threaded=True)
        repeats = exam.workers.ask(Repeat(point, _RUNS_FOR_A_RARE_DIFFERENCE))
        if isinstance(repeats, Failure):
            return Outcome([_unexplained(exam, trial)])
        variation, facts = (
            Variation(point, repeats, exam.fact(WiderForward).arithmetic),
            [Repeated(point, repeats)],
        )
        if not variation.reorders:
            defects = find_defects(exam.workers, [variation], pinned=False, thorough=False, large=False)
            return Outcome(defects or [_unexplained(exam, trial)])
    return Outcome([variation.reordering(origin_of(exam.workers, variation.point))], facts=facts)


def _reasons(exam: Examination, failed: Sequence[Trial]) -> Outcome:
    if random := randomness_in(exam):
        return Outcome([random.randomness(origin_of(exam.workers, random.point))])
    dissected, found = dissected_failures(exam), []
    for item, shown in diagnose_anatomies(dissected, exam.fact(WiderForward).arithmetic, exam.plan.max_error):
        curve = MeasureStepCurve(shown.point, shown.anatomy)
        found.append(replace(item, curve=ask_carefully(exam, curve)) if item.verdict == "precision" else item)
    explained = {(each.point.seed, each.anatomy.setting) for each in dissected}
    unexplained = [t for t in failed if t.outcome == "mismatch" and (t.seed, Setting.of(t)) not in explained]
    unrepeatable = [trial for trial in failed if trial.outcome == "not-reentrant"]
    if reordering_in(exam):
        # A sum that reorders can tip a close entry one way in the trial and the other in the probe.
        unexplained, unrepeatable = [], unrepeatable + unexplained
    outcome = _not_reentrant(exam, unrepeatable[0]) if unrepeatable else Outcome()
    doubts = [_unexplained(exam, trial) for trial in unexplained[:1]]
    return replace(outcome, findings=[*found, *outcome.findings, *doubts])


def _beside_a_defect(exam: Examination) -> list[str]:
    """Returns what can be said of failing trials when a defect rules out calling the gradient right."""
    defects = [found for found in exam.findings if found.defect]
    if not defects or not (failed_trials(exam) or diagnose_masking(exam)):
        return []
    if not exam.facts(Measured):
        return ["Your test fails. This defect can cause that, and hides any other reason until it is mended."]
    arithmetic = exam.fact(WiderForward).arithmetic
    reasons = [
        found for found, _ in diagnose_anatomies(dissected_failures(exam), arithmetic, exam.plan.max_error)
    ]
    if random := randomness_in(exam):
        reasons = [random.randomness(None)]
    elif (reordering := reordering_in(exam)) and any(t.outcome == "not-reentrant" for t in exam.trials):
        reasons.append(reordering.reordering(None))
    reasons += diagnose_masking(exam)
    # A steady error that is small beside the largest entry may be the very defect.
    return [another_reason(f) for f in reasons if f.defect is False and f.cause != "approximation"]


def explain_failures(exam: Examination) -> Outcome:
    """Returns the reasons. They are findings only if the gradient is confirmed and they failed a trial."""
    if not exam.facts(Confirmed):
        return Outcome(notes=_beside_a_defect(exam))
    read = {measured.seed for measured in exam.facts(Measured) if measured.derivative.readings}
    failed = [trial for trial in failed_trials(exam) if trial.seed in read]
    outcome = _reasons(exam, failed) if failed else Outcome()
    if masking := diagnose_masking(exam):
        reasons = [found for found in outcome.findings if found.verdict != masking[0].verdict or found.cause]
        outcome = replace(outcome, findings=[*masking, *reasons])
    retried = {each.point.seed for each in exam.facts(Retried)}
    by_convention = [held for held in exam.facts(HeldTo) if held.uses]
    if held := next((held for held in by_convention if held.point.seed in retried), None):
        outcome = replace(outcome, findings=[convention_finding(held), *outcome.findings])
    causes, arithmetic = {item.cause for item in outcome.findings}, exam.fact(WiderForward).arithmetic
    notes = []
    if by_convention and not held:
        notes.append(f"{convention_finding(by_convention[0]).summary} The probes kept to that.")
    if randomness_in(exam) and "randomness" not in causes:
        notes.append("The op draws random numbers, so the probes pinned its generators.")
    if (reordering := reordering_in(exam)) and "reordering" not in causes:
        notes.append(f"Sums reorder, harmlessly. {reordering.reordering(None).evidence[0]}")
    if arithmetic.how != "declared" and "downcast" not in causes:
        notes.append(narrowing(arithmetic))
    return replace(outcome, notes=notes)
