"""Calls the op on one seed after another until it runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Rejection, Survey
from gradcheck_cli.checks.failures import diagnose_failure, diagnose_plain_call
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.intent import NO_AUTOGRAD_GRAD
from gradcheck_cli.isolation.messages import Failure, Point, Request
from gradcheck_cli.results.model import Finding, Obligation, Status


@dataclass(frozen=True)
class TakeSurvey(Request[Survey]):
    point: Point


def _with_working_backward(exam: Examination, point: Point, survey: Survey) -> tuple[Point, Survey]:
    """Returns the point and its survey, or another pair if the caller can avoid the backward's trouble.

    A caller need not use autograd.grad, nor a loss that depends on an eigenvector's phase.
    """
    ways = []
    if point.order == 1 and (survey.backward or survey.fills_grad):
        ways.append(point.wrapped(through_grad=True).unbatched())
    if survey.backward:
        ways.append(point.wrapped(conventions=("phase",)).unbatched())
    for way in ways:
        other = exam.workers.ask(TakeSurvey(way))
        if isinstance(other, Survey) and not other.backward:
            # The control: a backward that raises only now and then was not mended by the other way.
            again = exam.workers.ask(TakeSurvey(point)) if survey.backward else survey
            if isinstance(again, Survey) and (again.backward or again.fills_grad):
                return way, other
    return point, survey


def _needs_writable_inputs(failure: Failure) -> bool:
    """Whether autograd stopped an in-place op only because its input is a leaf."""
    return failure.stage == "forward" and "leaf Variable that requires grad" in failure.message


def _run(exam: Examination) -> Outcome:
    findings: list[Finding] = []
    failures = []
    for point in exam.probed_points():
        reply = exam.workers.ask(TakeSurvey(point))
        if isinstance(reply, Failure) and _needs_writable_inputs(reply):
            point = point.wrapped(shielded=True).unbatched()
            reply = exam.workers.ask(TakeSurvey(point))
        if not isinstance(reply, Failure):
            return _describe(exam, *_with_working_backward(exam, point, reply), findings)
        failures.append(reply)
        findings.append(diagnose_failure(reply, point))
        if reply.stage == "load" or reply.spoils_worker:
            break
    unloadable = failures[-1].stage == "load"
    if failures[-1].spoils_worker and not unloadable:
        return Outcome(findings, disproves={Premise.RUNS})
    # A search passes over the choices that the op rejects. Elsewhere their trials are still reported.
    disproves = {Premise.RUNS, Premise.CALLABLE} if unloadable or not exam.scope.thorough else {Premise.RUNS}
    return Outcome(findings, facts=[Rejection(failures[0])], disproves=disproves)


def _describe(exam: Examination, point: Point, survey: Survey, findings: list[Finding]) -> Outcome:
    """Returns what the first call that ran means for the later checks, and sizes the op's workers."""
    notes = list(survey.notes)
    if survey.sparse:
        point = replace(point, sparsity="masked" if exam.plan.masked else "sparse")
    if most := survey.cost.most_workers():
        exam.workers.limit_to(most)
    constants = [
        Obligation(f"the gradient through output {index}", Status.NOT_APPLICABLE, "it does not require grad")
        for index in (survey.untracked if survey.differentiable and point.order == 1 else ())
    ]
    if survey.backward:
        findings.append(diagnose_plain_call(survey.backward, point))
    elif not survey.dense:
        summary = "The probes take no nested, mkldnn or huge sparse tensors, so stock gradcheck alone judged."
        advice = "Wrap the op so that it takes and returns dense tensors, such as a sparse tensor's values."
        findings.append(finding("inconclusive", None, summary, [advice], point, subject="layout"))
    disproves = set() if survey.dense and not survey.backward else {Premise.RUNS}
    if point.wrappers.shielded and not exam.point.wrappers.shielded:
        notes.append("The op writes into an input and tells autograd so. It was given copies.")
    refused = [NO_AUTOGRAD_GRAD] if point.wrappers.through_grad else []
    return Outcome(findings, notes, [survey], disproves, lambda _: point, obligations=[*constants, *refused])


SURVEY = Check("first call", _run)
