"""Compares the backward with finite differences on each seed, and then weighs the seeds together."""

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
from gradcheck_cli.checks.derivative.data import Derivative, FindWiderForward, MeasureDerivative
from gradcheck_cli.checks.derivative.script import derivative_experiment
from gradcheck_cli.checks.facts import Confirmed, HeldTo, NeedsSlopes, Survey, Suspect, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import widest_dtype

_RESOLUTION_SEEDS = 2  # on which the smallest detectable error is measured; one seed may be unlucky


def _find_arithmetic(exam: Examination) -> Outcome:
    """Finds which precision the op computes in, and a float64 version of it to take finite differences of.

    A kernel may crash on a step outside its domain, or on float64 inputs. So after a failure the question is
    asked again with short steps, and then without float64 too.
    """
    # Only finite differences need the float64 version, for which a kernel may have to be compiled anew.
    wider = not exam.point.by_reference and "gradient" in (exam.plan.only_checks or ["gradient"])
    # Float64 inputs may corrupt a float32 kernel's process, so they get one of their own.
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
    if not reply.reference_gap or exam.plan.has_reference:  # the reference check reports a gap itself
        return Outcome(facts=[reply])
    gap = f"its output differs from the op's by {percent(reply.reference_gap)}, which is more than rounding"
    return Outcome(notes=[f"The reference was not used: {gap}."], facts=[reply])


def _request_at(exam: Examination, point: Point) -> MeasureDerivative:
    """Returns the request to measure one seed, with the method that suits the op's size."""
    survey, wider_forward = exam.fact(Survey), exam.fact(WiderForward)
    # Holding a convention fixed, such as a matrix's symmetry, changes the op but not the user's reference.
    # So the slopes must come from the op itself, in float64.
    if point.wrappers.conventions and wider_forward.best == "reference":
        wider_forward = replace(wider_forward, best="float64")
    failed = [trial for trial in exam.trials if trial.outcome in ("mismatch", "not-reentrant")]
    return MeasureDerivative(
        point,
        exam.plan.max_error,
        wider_forward,
        failing_eps=failed[0].eps if failed else None,
        # With `only_checks` no gradcheck runs, so nothing else needs the whole Jacobian.
        projected=survey.cost.method != "whole" or bool(exam.plan.only_checks),
        with_resolution=point.seed - survey.seed < (1 if exam.is_large else _RESOLUTION_SEEDS),
        # Their indices count every input, so they are void if one is frozen.
        suspects=() if point.wrappers.frozen else tuple(exam.facts(Suspect)),
    )


def _measure_at(exam: Examination, point: Point) -> Outcome:
    """Compares the backward with finite differences on one seed, again with short steps after a crash."""
    request = _request_at(exam, point)
    reply, outcome = exam.workers.ask(request), Outcome()
    if isinstance(reply, Failure) and reply.spoils_worker and not point.execution.short_steps:
        note = f"Large finite-difference steps ended in {headline(reply)}, so only small ones were used."
        outcome = Outcome(notes=[note], adapt=lambda later: later.executed(short_steps=True))
        reply = exam.workers.ask(replace(request, point=outcome.adapted(point)))
    if isinstance(reply, Failure):
        return replace(outcome, findings=[diagnose_failure(reply, point)])
    return replace(outcome, findings=reply.findings, facts=[reply])


def _check_other_inputs(exam: Examination, findings: Sequence[Finding]) -> Outcome:
    """Checks the seed again, with requires_grad turned off for the inputs that these findings name."""
    frozen = (*exam.point.wrappers.frozen, *(found.input for found in findings if found.input))
    return _check_seed(replace(exam, point=exam.point.wrapped(frozen=frozen)))


def _check_seed(exam: Examination) -> Outcome:
    """Returns what one seed shows of the gradient. A defect spares the later seeds.

    A measurement stops at a NaN, or at an error that the user has declared intended (a surrogate gradient).
    Neither may hide a fault in another input, so the other inputs are then checked without that one.
    """
    outcome = judge_within_conventions(exam, _measure_at(exam, exam.point), partial(_measure_at, exam))
    findings = outcome.findings
    not_allowed = [found for found in findings if not exam.plan.allows(found)]
    if [found.cause for found in not_allowed] == ["non-finite"]:
        others = _check_other_inputs(exam, not_allowed).findings
        findings = [*findings, *(found for found in others if found.verdict == "wrong-gradient")]
    if not_allowed:
        has_defect = any(found.defect for found in not_allowed)
        return replace(outcome, findings=findings, disproves={Premise.UNREFUTED} if has_defect else set())
    # An allowed stop-gradient has been checked already, with the detached value held fixed.
    if not (surrogates := [found for found in findings if found.rule != STOP_GRADIENT]):
        return outcome
    rest = _check_other_inputs(exam, surrogates)
    return replace(rest, findings=[*surrogates, *rest.findings])


def _weigh_seeds(exam: Examination) -> Outcome:
    """Says whether all seeds together confirm the gradient.

    If that holds only within one of torch's conventions, such as cholesky's symmetric input, then later
    checks (forward mode, explored inputs) are made to call the op within that convention too.
    """
    rounding = exam.fact(WiderForward).arithmetic.format
    outcome = confirm(exam.facts(Derivative), exam.point, exam.plan.max_error, rounding)
    if kinds := sorted({use.kind for held in exam.facts(HeldTo) for use in held.uses} - {"steps"}):
        return replace(outcome, adapt=lambda point: point.wrapped(conventions=tuple(kinds)).unbatched())
    return outcome


def _needs_finite_differences(exam: Examination) -> bool:
    """Whether finite differences judge the gradient: not if it is a surrogate, or a reference judges it."""
    if exam.point.order == 1 and exam.plan.surrogate:
        return False
    return not exam.point.by_reference or bool(exam.facts(NeedsSlopes))


ARITHMETIC = Check("arithmetic", _find_arithmetic, {Premise.RUNS, Premise.SAFE_MEMORY}, [Survey])
DERIVATIVE = Check(
    "gradient",
    _check_seed,
    {Premise.HAS_JACOBIAN, Premise.UNREFUTED},
    [WiderForward],
    is_wanted=_needs_finite_differences,
    schedule=Schedule.EACH_SEED,
    experiment=derivative_experiment,
)
CONFIRMATION = Check("gradient", _weigh_seeds, {Premise.UNREFUTED}, [Derivative])
CONVENTIONS = Check("failing trials", explain_conventions, needs=[Confirmed], fix=convention_fix)
