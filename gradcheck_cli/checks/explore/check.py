"""Asks what can vary once the gradient is confirmed, and which variations are valid."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.checks.base import Check, Examination, Outcome
from gradcheck_cli.checks.facts import Confirmed, Variable
from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.isolation.messages import Failure, Point, Request
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.results.model import Obligation, Status


@dataclass(frozen=True)
class ListCases(Request[Variable]):
    point: Point


@dataclass(frozen=True)
class AdmitCase(Request[str | None]):
    """Why the point's case says nothing of the op. The reference, or else the op, must take its inputs."""

    point: Point


def _run(exam: Examination) -> Outcome:
    reply = exam.workers.ask(ListCases(exam.point))
    if isinstance(reply, Failure):
        circumstance = "Each Triton kernel took its first autotune config."
        return Outcome([diagnose_failure(reply, exam.point, circumstance)])
    return Outcome(facts=[reply])


def _why_invalid(reply: str | Failure) -> tuple[Status, str]:
    if isinstance(reply, str):
        return Status.NOT_APPLICABLE, reply
    # With no line of the user's in it, an exception while the inputs were varied is ours too.
    in_varying = reply.stage == "inputs" and not reply.location and reply.name != "SetupError"
    if (reply.is_ours or in_varying) and not reply.spoils_worker:
        return Status.OUR_BUG, f"gradcheck-doctor itself failed: {headline(reply)}"
    if reply.stage == "forward" and reply.kind == "exception":
        return Status.REFUSED, f"the op refuses it: {headline(reply)}"
    return Status.NOT_APPLICABLE, f"those inputs may not be valid: {headline(reply)}"


def _admit(exam: Examination) -> Outcome:
    """Says why the point's case cannot be judged, if one call of the reference or the op shows that."""
    reply = exam.workers.ask(AdmitCase(exam.point))
    return Outcome(obligations=[Obligation("the case", *_why_invalid(reply))] if reply else [])


def _is_wanted(exam: Examination) -> bool:
    return (
        exam.plan.explore and exam.scope.thorough and exam.point.order == 1 and CASE not in exam.point.params
    )


CASES = Check("exploring", _run, needs=[Confirmed], is_wanted=_is_wanted)
ADMISSION = Check("exploring", _admit)
