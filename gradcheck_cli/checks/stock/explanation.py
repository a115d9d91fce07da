"""Finds the reason for each failing trial in the test's own step, tolerances or `masked`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck_cli.checks.base import Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Confirmed, Rerun, Suspect, Unexplained, WiderForward
from gradcheck_cli.checks.findings import another_reason
from gradcheck_cli.checks.stock.data import Anatomy, DissectFailures, MeasureStepCurve
from gradcheck_cli.checks.stock.judge import diagnose_anatomies, narrowing
from gradcheck_cli.checks.stock.masking import diagnose_masking
from gradcheck_cli.isolation.messages import Failure, Reply, Request
from gradcheck_cli.plans.plan import Setting


def _ask_carefully(exam: Examination, request: Request[Reply]) -> Reply | None:
    """Asks, and again with short steps if the op does not survive long ones."""
    asked: Any = request
    for attempt in (request, replace(asked, point=asked.point.executed(short_steps=True))):
        reply = exam.workers.ask(attempt)
        if not isinstance(reply, Failure):
            return reply
    return None


def dissect_failures(exam: Examination) -> Outcome:
    """Splits the error of each failing trial's worst entry into rounding, curvature and kinks."""
    failed = tuple(map(Setting.of, exam.failed_trials))
    request = DissectFailures(exam.point, failed, exam.fact(WiderForward).arithmetic.quantises)
    anatomies = _ask_carefully(exam, request) or ()
    suspects = dict.fromkeys(Suspect(anatomy.coordinate, anatomy.output) for anatomy in anatomies)
    return Outcome(facts=[*anatomies, *suspects])


def _anatomies(exam: Examination) -> list[Anatomy]:
    """Returns those of the failed trials. Those of a rerun within conventions take precedence."""
    rerun = {each.seed for each in exam.facts(Rerun) if each.within_conventions}
    return [a for a in exam.facts(Anatomy) if a.point.wrappers.conventions or a.point.seed not in rerun]


def _beside_a_defect(exam: Examination) -> Outcome:
    """Returns notes on the failing trials, since a defect rules out calling the gradient right."""
    masking = diagnose_masking(exam)
    if not (any(found.defect for found in exam.findings) and (exam.failed_trials or masking)):
        return Outcome()
    if Premise.HAS_JACOBIAN in exam.disproved or not exam.facts(WiderForward):
        note = "This defect can make your test fail, and hides any other reason until it is fixed."
        return Outcome(notes=[note])
    shown = diagnose_anatomies(_anatomies(exam), exam.fact(WiderForward).arithmetic, exam.plan.max_error)
    reasons = [*(found for found, _ in shown), *masking]
    # A steady error that is small beside the largest entry may be the very defect.
    notes = [another_reason(f) for f in reasons if f.defect is False and f.cause != "approximation"]
    return Outcome(notes=notes, facts=[Unexplained(exam.failed_trials)])


def explain_failures(exam: Examination) -> Outcome:
    """Returns the reasons. They are findings only if the gradient is confirmed and they failed a trial."""
    if not exam.facts(Confirmed):
        return _beside_a_defect(exam)
    failed = [trial for trial in exam.failed_trials if trial.seed in exam.fact(Confirmed).seeds]
    anatomies, arithmetic = _anatomies(exam) if failed else [], exam.fact(WiderForward).arithmetic
    findings = diagnose_masking(exam)
    for found, shown in diagnose_anatomies(anatomies, arithmetic, exam.plan.max_error):
        curve = MeasureStepCurve(shown.point, shown)
        findings.append(replace(found, curve=_ask_carefully(exam, curve) if found.cause else None))
    explained = {(each.point.seed, each.setting) for each in anatomies}
    rest = [t for t in failed if t.outcome != "mismatch" or (t.seed, Setting.of(t)) not in explained]
    is_hidden = arithmetic.how != "declared" and all(found.cause != "downcast" for found in findings)
    return Outcome(findings, [narrowing(arithmetic)] if is_hidden else [], [Unexplained(rest)])
