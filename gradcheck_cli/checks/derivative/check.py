"""Measures the derivative on each seed as far as the first proof, and weighs the seeds together."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.arithmetic.data import Witnesses
from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.derivative.advice import advise
from gradcheck_cli.checks.derivative.confirmation import confirm
from gradcheck_cli.checks.derivative.data import Measured, MeasureDerivative, NeedsSlopes, Suspect
from gradcheck_cli.checks.derivative.judge import convictions
from gradcheck_cli.checks.derivative.script import derivative_experiment
from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.checks.survey.check import is_large
from gradcheck_cli.checks.survey.data import Survey
from gradcheck_cli.messages import Failure

_RESOLUTION_SEEDS = 2  # one may be unlucky


def _measure(exam: Examination) -> Outcome:
    point, max_error = exam.point, exam.plan.max_error
    test_step = next(
        (trial.eps for trial in exam.trials if trial.outcome in ("mismatch", "not-reentrant")), None
    )
    early = point.seed < exam.fact(Survey).seed + (1 if is_large(exam) else _RESOLUTION_SEEDS)
    projected, suspects = exam.fact(Survey).cost.method != "whole", tuple(exam.facts(Suspect))
    suspects = () if point.frozen else suspects
    request = MeasureDerivative(point, max_error, exam.fact(Witnesses), test_step, projected, early, suspects)
    reply, outcome = exam.workers.ask(request), Outcome()
    if isinstance(reply, Failure) and reply.spoils_worker and not point.short_steps:
        note = f"The probe's longer steps ended in {headline(reply)}, so it kept to short ones."
        outcome = Outcome(notes=[note], calling={"short_steps": True})
        reply = exam.workers.ask(replace(request, point=replace(point, short_steps=True)))
    if isinstance(reply, Failure):
        return replace(outcome, findings=[diagnose_failure(reply, point)])
    findings = convictions(point, reply, max_error)
    if findings and all(found.rule in exam.plan.allow for found in findings):
        # A proof ends the search, so the other inputs have yet to be examined.
        frozen = (*point.frozen, *(found.input for found in findings if found.input))
        rest = _measure(replace(exam, point=replace(point, frozen=frozen)))
        return replace(rest, findings=[*findings, *rest.findings])
    disproves = {Premise.UNREFUTED} if any(found.defect for found in findings) else set()
    return replace(outcome, findings=findings, facts=[Measured(point.seed, reply)], disproves=disproves)


def _confirm(exam: Examination) -> Outcome:
    derivatives = {measured.seed: measured.derivative for measured in exam.facts(Measured)}
    return confirm(derivatives, exam.point, exam.plan.max_error, exam.fact(Witnesses).arithmetic.format)


def _is_held_to_derivative(exam: Examination) -> bool:
    if exam.point.order == 1 and exam.plan.surrogate:
        return False
    return not exam.point.by_reference or bool(exam.facts(NeedsSlopes))


DERIVATIVE = Check(
    "gradient",
    _measure,
    {Premise.HAS_JACOBIAN, Premise.UNREFUTED},
    [Witnesses],
    is_wanted=_is_held_to_derivative,
    schedule=Schedule.EACH_SEED,
    fix=advise,
    experiment=derivative_experiment,
)
CONFIRMATION = Check("gradient", _confirm, {Premise.UNREFUTED}, [Measured])
