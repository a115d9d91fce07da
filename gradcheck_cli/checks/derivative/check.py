"""Measures the derivative on each seed as far as the first proof, and weighs the seeds together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.derivative.confirmation import confirm
from gradcheck_cli.checks.derivative.conventions import (
    STOP_GRADIENT,
    convention_fix,
    explain_conventions,
    judge_within_conventions,
)
from gradcheck_cli.checks.derivative.data import FindWiderForward, Measured, MeasureDerivative
from gradcheck_cli.checks.derivative.judge import convictions
from gradcheck_cli.checks.derivative.script import derivative_experiment
from gradcheck_cli.checks.facts import Confirmed, HeldTo, NeedsSlopes, Survey, Suspect, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import widest_dtype

_RESOLUTION_SEEDS = 2  # on which the smallest detectable error is measured; one seed may be unlucky


def _find_arithmetic(exam: Examination) -> Outcome:
    """Asks what the op computes in, more and more carefully until it survives the question."""
    # Only finite differences need a wider forward, for which a kernel may have to be compiled anew.
    wider = not exam.point.by_reference and "gradient" in (exam.plan.only_checks or ["gradient"])
    # A float32-only kernel may not survive doubles, nor any kernel a step outside its domain.
    fresh = exam.scope.thorough and wider and exam.point.dtype != widest_dtype(exam.point.dtype)
    careful = exam.point.executed(short_steps=True)
    for request in (
        FindWiderForward(exam.point, wider),
        FindWiderForward(careful, wider),
        FindWiderForward(careful, wider, intrusive=False),
    ):
        reply = exam.workers.ask(request, fresh=fresh)
        if not isinstance(reply, Failure):
            break
    if isinstance(reply, Failure):
        return Outcome([diagnose_failure(reply, exam.point)])
    if not reply.reference_gap or exam.plan.has_reference:  # which has a check of its own
        return Outcome(facts=[reply])
    gap = f"its output differs from the op's by {percent(reply.reference_gap)}, which is more than rounding"
    return Outcome(notes=[f"The reference was not used: {gap}."], facts=[reply])


def _measure_at(exam: Examination, point: Point) -> Outcome:
    """Compares the backward with finite differences on one seed, again with short steps after a crash."""
    max_error, wider_forward = exam.plan.max_error, exam.fact(WiderForward)
    # The report marks the user's own eps on its chart of the error against the step.
    failing_eps = next(
        (trial.eps for trial in exam.trials if trial.outcome in ("mismatch", "not-reentrant")), None
    )
    earlier_seeds = point.seed - exam.fact(Survey).seed
    with_resolution = earlier_seeds < (1 if exam.is_large else _RESOLUTION_SEEDS)
    # Random projections are quicker than a whole Jacobian, unless the gradcheck trials need that anyway.
    # With `only_checks`, no trials run.
    projected = exam.fact(Survey).cost.method != "whole" or bool(exam.plan.only_checks)
    # The entries at which trials failed. Their indices count every input, so they are void if one is frozen.
    suspects = () if point.wrappers.frozen else tuple(exam.facts(Suspect))
    # Holding a convention fixed, such as a matrix's symmetry, changes the op but not the user's reference.
    # So the slopes must come from the op itself, in float64.
    if point.wrappers.conventions and wider_forward.best == "reference":
        wider_forward = replace(wider_forward, best="float64")
    request = MeasureDerivative(
        point, max_error, wider_forward, failing_eps, projected, with_resolution, suspects
    )
    reply, outcome = exam.workers.ask(request), Outcome()
    if isinstance(reply, Failure) and reply.spoils_worker and not point.execution.short_steps:
        note = f"Large finite-difference steps ended in {headline(reply)}, so only small ones were used."
        outcome = Outcome(notes=[note], adapt=lambda later: later.executed(short_steps=True))
        reply = exam.workers.ask(replace(request, point=point.executed(short_steps=True)))
    if isinstance(reply, Failure):
        return replace(outcome, findings=[diagnose_failure(reply, point)])
    findings = convictions(point, reply, max_error)
    return replace(outcome, findings=findings, facts=[Measured(point.seed, reply)])


def _without(exam: Examination, findings: Sequence[Finding]) -> Outcome:
    """Examines the inputs that these findings are not about."""
    frozen = (*exam.point.wrappers.frozen, *(found.input for found in findings if found.input))
    return _measure(replace(exam, point=exam.point.wrapped(frozen=frozen)))


def _measure(exam: Examination) -> Outcome:
    """Judges one seed. Where a NaN or an allowed surrogate ends the probe, other inputs get a turn."""
    outcome = judge_within_conventions(exam, _measure_at(exam, exam.point), partial(_measure_at, exam))
    findings = outcome.findings
    standing = [found for found in findings if not exam.plan.allows(found)]
    if [found.cause for found in standing] == ["non-finite"]:
        others = [found for found in _without(exam, standing).findings if found.verdict == "wrong-gradient"]
        outcome = replace(outcome, findings=[*findings, *others])
    if standing:
        return replace(outcome, disproves={Premise.UNREFUTED} if any(f.defect for f in standing) else set())
    # An allowed stop-gradient has been checked already, with the detached value held fixed.
    if not (surrogates := [found for found in findings if found.rule != STOP_GRADIENT]):
        return outcome
    rest = _without(exam, surrogates)
    return replace(rest, findings=[*surrogates, *rest.findings])


def _confirm(exam: Examination) -> Outcome:
    """Weighs all seeds together, and makes later checks keep to the conventions that those needed."""
    derivatives = {measured.seed: measured.derivative for measured in exam.facts(Measured)}
    outcome = confirm(derivatives, exam.point, exam.plan.max_error, exam.fact(WiderForward).arithmetic.format)
    if kinds := sorted({use.kind for held in exam.facts(HeldTo) for use in held.uses} - {"steps"}):
        # Tangents in forward mode, and explored cases, must keep to them too.
        return replace(outcome, adapt=lambda point: point.wrapped(conventions=tuple(kinds)).unbatched())
    return outcome


def _is_held_to_derivative(exam: Examination) -> bool:
    """Whether finite differences judge the gradient: not if it is a surrogate, or a reference does."""
    if exam.point.order == 1 and exam.plan.surrogate:
        return False
    return not exam.point.by_reference or bool(exam.facts(NeedsSlopes))


ARITHMETIC = Check("arithmetic", _find_arithmetic, {Premise.RUNS, Premise.SAFE_MEMORY}, [Survey])
DERIVATIVE = Check(
    "gradient",
    _measure,
    {Premise.HAS_JACOBIAN, Premise.UNREFUTED},
    [WiderForward],
    is_wanted=_is_held_to_derivative,
    schedule=Schedule.EACH_SEED,
    experiment=derivative_experiment,
)
CONFIRMATION = Check("gradient", _confirm, {Premise.UNREFUTED}, [Measured])
CONVENTIONS = Check("failing trials", explain_conventions, needs=[Confirmed], fix=convention_fix)
