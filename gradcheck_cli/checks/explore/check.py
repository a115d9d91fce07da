"""Asks what can vary, once the gradient is confirmed on the inputs as given."""

from __future__ import annotations

from gradcheck_cli.checks.base import Check, Examination, Outcome
from gradcheck_cli.checks.explore.data import ListCases, ToExplore
from gradcheck_cli.checks.facts import Confirmed
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.plans.cases import CASE


def _run(exam: Examination) -> Outcome:
    reply = exam.workers.ask(ListCases(exam.point))
    if isinstance(reply, Failure):
        return Outcome(
            [diagnose_failure(reply, exam.point, "Each Triton kernel took its first autotune config.")]
        )
    return Outcome(facts=[ToExplore(reply)])


def _is_wanted(exam: Examination) -> bool:
    return (
        exam.plan.explore and exam.scope.thorough and exam.point.order == 1 and CASE not in exam.point.params
    )


CASES = Check("exploring", _run, needs=[Confirmed], is_wanted=_is_wanted)
