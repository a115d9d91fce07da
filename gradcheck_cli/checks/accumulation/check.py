"""Holds a backward that fills `.grad` itself to autograd's rule that gradients add up."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.accumulation.data import AccumulateTwice
from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import WiderForward
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.checks.findings import advice_for, finding
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.results.model import Finding, Fix, Size
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.tolerances import breach_limit


def _run(exam: Examination) -> Outcome:
    reply = exam.workers.ask(AccumulateTwice(exam.point))
    if isinstance(reply, Failure):
        return Outcome([diagnose_failure(reply, exam.point)])
    limit = breach_limit(exam.fact(WiderForward).arithmetic.format, exam.plan.max_error)
    return Outcome(
        [
            finding(
                "wrong-gradient",
                "contract",
                f"The backward does not add to what {each.place.name}.grad already holds.",
                [f"After two equal passes it is {percent(each.error)} off twice its value after one."],
                exam.point,
                each.place,
                size=Size(each.error),
                conditions={"replaces_grad": True},
            )
            for each in reply
            if each.error > limit
        ]
    )


def _advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    remedy = "Add to .grad where it is not None, or gradient accumulation and shared weights lose updates."
    return advice_for(findings[0], remedy) if "replaces_grad" in findings[0].conditions else None


ACCUMULATION = Check(
    "accumulation",
    _run,
    {Premise.RUNS, Premise.SAFE_MEMORY, Premise.HAS_JACOBIAN, Premise.REPEATS},
    [WiderForward],
    lambda exam: exam.point.wrappers.through_grad,
    fix=_advise,
)
