"""With the gradient confirmed, finds the reason for each failing trial. One with none is inconclusive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradcheck_cli.diagnosis.findings import finding
from gradcheck_cli.diagnosis.precision import diagnose_anatomies, narrowing
from gradcheck_cli.diagnosis.repeatability import Variation
from gradcheck_cli.evidence.base import Failure, Point
from gradcheck_cli.evidence.derivative import Anatomy, Arithmetic, Derivative, MeasureStepCurve
from gradcheck_cli.evidence.repeat import Repeat
from gradcheck_cli.isolation.crew import Asker
from gradcheck_cli.model import Finding, StepCurve, Trial
from gradcheck_cli.session.record import Examination
from gradcheck_cli.session.repeatability import RUNS_FOR_A_RARE_DIFFERENCE, find_defects, find_origin
from gradcheck_cli.session.trials import setting_of


def _unexplained(exam: Examination, trial: Trial) -> Finding:
    summary = f"A trial ended in {trial.outcome}, and no probe could make that happen again."
    evidence = ["That may be a rare race. More repeats, or larger inputs, would show it."]
    return finding("inconclusive", None, summary, evidence, exam.at(trial.seed))


def _not_reentrant(asker: Asker, exam: Examination, trial: Trial, arithmetic: Arithmetic) -> list[Finding]:
    variation = exam.reordering
    if variation is None:
        point = replace(exam.at(trial.seed), threaded=True)
        repeats = asker.ask(Repeat(point, RUNS_FOR_A_RARE_DIFFERENCE))
        if isinstance(repeats, Failure):
            return [_unexplained(exam, trial)]
        variation = Variation(point, repeats, arithmetic)
        if not variation.reorders:
            defects = find_defects(asker, [variation], pinned=False, thorough=False, large=False)
            return defects or [_unexplained(exam, trial)]
        exam.manner = replace(exam.manner, steady=False)
    return [variation.reordering(find_origin(asker, variation.point))]


def _curve(asker: Asker, point: Point, anatomy: Anatomy) -> StepCurve | None:
    """With short steps only, for an op that may not survive long ones."""
    for gentle in (False, True) if asker.isolated else (True,):
        reply = asker.ask(MeasureStepCurve(point, anatomy, gentle))
        if not isinstance(reply, Failure):
            return reply
    return None


def _reasons(
    asker: Asker,
    exam: Examination,
    failed: Sequence[Trial],
    derivatives: Mapping[int, Derivative],
    max_error: float,
) -> list[Finding]:
    assert exam.witnesses is not None
    if random := exam.random:
        return [random.randomness(find_origin(asker, random.point))]
    dissected = [(exam.at(seed), anatomy) for seed, d in derivatives.items() for anatomy in d.anatomies]
    found = [
        replace(item, curve=_curve(asker, point, anatomy)) if item.verdict == "precision" else item
        for item, point, anatomy in diagnose_anatomies(dissected, exam.witnesses.arithmetic, max_error)
    ]
    explained = {(point.seed, anatomy.setting) for point, anatomy in dissected}
    unexplained = [t for t in failed if t.outcome == "mismatch" and (t.seed, setting_of(t)) not in explained]
    unrepeatable = [trial for trial in failed if trial.outcome == "not-reentrant"]
    if exam.reordering:
        # A sum that reorders can tip a close entry one way in the trial and the other in the probe.
        unexplained, unrepeatable = [], unrepeatable + unexplained
    if unrepeatable:
        found += _not_reentrant(asker, exam, unrepeatable[0], exam.witnesses.arithmetic)
    return found + [_unexplained(exam, trial) for trial in unexplained[:1]]


def account_for_failures(
    asker: Asker, exam: Examination, derivatives: Mapping[int, Derivative], max_error: float
) -> None:
    assert exam.witnesses is not None
    measured = {seed: derivative for seed, derivative in derivatives.items() if derivative.readings}
    failed = [t for t in exam.trials if t.outcome in ("mismatch", "not-reentrant") and t.seed in measured]
    found = _reasons(asker, exam, failed, measured, max_error) if failed else []
    exam.findings += found
    causes = {item.cause for item in found}
    if exam.random and "randomness" not in causes:
        exam.notes.append("The op draws random numbers, so the probes pinned its generators.")
    if exam.reordering and "reordering" not in causes:
        exam.notes.append(f"Sums reorder, harmlessly. {exam.reordering.reordering(None).evidence[0]}")
    if exam.witnesses.arithmetic.how != "declared" and "downcast" not in causes:
        exam.notes.append(narrowing(exam.witnesses.arithmetic))
