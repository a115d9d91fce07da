"""Looks for in-place work, and has the later checks give such an op fresh copies."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.checks.in_place.script import overwriting_experiment
from gradcheck_cli.isolation.messages import Failure, Point, Request


@dataclass(frozen=True)
class FindInPlaceWork(Request[Outcome]):
    """The outcome is empty unless the op works in place."""

    point: Point


def _run(exam: Examination) -> Outcome:
    reply = exam.workers.ask(FindInPlaceWork(exam.point))
    if isinstance(reply, Failure):
        return Outcome([diagnose_failure(reply, exam.point)])
    if reply.findings or reply.notes:
        return replace(reply, adapt=lambda point: point.wrapped(shielded=True).unbatched())
    return reply


IN_PLACE = Check(
    "in-place work", _run, {Premise.RUNS, Premise.SAFE_MEMORY}, experiment=overwriting_experiment
)
