"""Tests the reference itself, compares the op with it on each seed, and weighs the seeds together."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import NeedsSlopes, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, outcome_of
from gradcheck_cli.checks.reference.data import IN_REFERENCE, CheckReference, Compare, NotADerivative
from gradcheck_cli.checks.reference.fix import recommend_tolerances
from gradcheck_cli.checks.reference.judge import (
    Agreed,
    confirm,
    convictions,
    detached_output,
    not_a_derivative,
    obligations,
    reference_failed,
    surplus_notes,
)
from gradcheck_cli.checks.reference.script import reference_experiment
from gradcheck_cli.isolation.messages import Convention, Failure, Point
from gradcheck_cli.results.model import Obligation, Status, Trial, TrialOutcome

_TORCHS_CONVENTIONS: tuple[Convention, ...] = ("symmetric", "triangular", "padding")


def _trial(point: Point, outcome: TrialOutcome, detail: str | None = None) -> Trial:
    return Trial("reference", point.dtype, 0.0, 0.0, 0.0, 0.0, point.seed, point.params, outcome, detail)


def _unsound_gradient(exam: Examination) -> NotADerivative | None:
    """Returns a gradient of the reference's that neither torch's conventions nor an allowed stop explain."""
    point, explained = exam.point, tuple[str, ...]()

    def ask(*conventions: Convention) -> NotADerivative | Failure | None:
        request = CheckReference(point.wrapped(conventions=conventions), exam.plan.max_error, explained)
        return exam.workers.ask(request)

    # The comparison shows a failure for what it is.
    while isinstance(found := ask(), NotADerivative):
        stop = replace(not_a_derivative(point, found), rule="stop-gradient")
        held = (
            ask(*_TORCHS_CONVENTIONS, "stop-gradient")
            if exam.plan.allows(stop)
            else ask(*_TORCHS_CONVENTIONS)
        )
        if isinstance(held, Failure) or (held and held.place == found.place):
            return found
        explained += (found.place.name,)
    return None


def _test_reference(exam: Examination) -> Outcome:
    if (found := _unsound_gradient(exam)) is None:
        return Outcome()
    wider_forward = replace(exam.fact(WiderForward), best="reference")
    return Outcome([not_a_derivative(exam.point, found)], facts=[NeedsSlopes(), wider_forward])


def _compare(exam: Examination) -> Outcome:
    point, max_error, earlier = exam.point, exam.plan.max_error, exam.facts(Agreed)
    step_bits = earlier[0].compared.step_bits if earlier else None
    convicted = any(found.defect and "result" in found.conditions for found in exam.findings)
    reply = exam.workers.ask(
        Compare(point, max_error, exam.fact(WiderForward).arithmetic, step_bits, convicted)
    )
    if isinstance(reply, Failure):
        theirs = reply.stage == "probe" and reply.spoils_worker and reply.journal[-1:] == (IN_REFERENCE,)
        found = reference_failed(point, reply) if theirs else diagnose_failure(reply, point)
        trial = _trial(point, outcome_of(reply), found.evidence[0])
        return Outcome(
            [found], trials=[trial], disproves={Premise.CALLABLE} if reply.spoils_worker else set()
        )
    trusted = not exam.facts(NeedsSlopes)
    findings = convictions(point, reply, max_error, trust_gradients=trusted)
    differs = findings or any(reading.disagreement for reading in reply.readings)
    outcome: TrialOutcome = "exception" if reply.reference_failure else "mismatch" if differs else "pass"
    trial = _trial(point, outcome, findings[0].summary if findings else None)
    facts = [] if findings else [Agreed(reply)]
    if not earlier:  # the other outputs' gradients are still compared
        findings += [detached_output(point, found) for found in reply.detached]
    return Outcome(
        [] if convicted else findings,
        surplus_notes(reply),
        facts,
        trials=[trial],
        obligations=obligations(reply, trust_gradients=trusted),
    )


def _compare_outputs(exam: Examination) -> Outcome:
    """Finite differences judge the gradient, so only the outputs are held to the reference."""
    for point in exam.probed_points():
        outcome = _compare(replace(exam, point=point))
        if defects := [found for found in outcome.findings if found.defect]:
            return Outcome(defects)
        if unused := next(iter(outcome.findings), None):
            why = f"{unused.summary} {unused.evidence[0]}".removesuffix(".")
            status = Status.NOT_APPLICABLE if "draws" in unused.conditions else Status.FAILED
            return Outcome(obligations=[Obligation("reference", status, why[0].lower() + why[1:])])
        exam = exam.after(outcome)
    lacking = dict.fromkeys(name for agreed in exam.facts(Agreed) for name in agreed.compared.lacking)
    why = "the reference does not return it"
    return Outcome(
        obligations=[Obligation(f"the value of the {name}", Status.NOT_APPLICABLE, why) for name in lacking]
    )


def _confirm(exam: Examination) -> Outcome:
    return confirm(exam.point, [agreed.compared for agreed in exam.facts(Agreed)])


def _has_agreed(exam: Examination) -> bool:
    return not any("witness" in found.conditions for found in exam.findings)


_SOUND = {Premise.CALLABLE, Premise.RUNS, Premise.SAFE_MEMORY, Premise.REPEATS}

OUTPUTS = Check(
    "reference",
    _compare_outputs,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: (
        exam.plan.has_reference and exam.point.order == 1 and not exam.plan.is_held_to_reference
    ),
)
SOUNDNESS = Check(
    "soundness of the reference",
    _test_reference,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: exam.point.by_reference and not exam.plan.surrogate,
)
COMPARISON = Check(
    "reference",
    _compare,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: exam.point.by_reference,
    schedule=Schedule.SEED_AFTER_SEED,
    experiment=reference_experiment,
    recommend=recommend_tolerances,
    runs_trials=True,
)
AGREEMENT = Check(
    "gradient", _confirm, needs=[Agreed], applies=_has_agreed, is_wanted=lambda exam: exam.point.by_reference
)
