"""Asks for the op's arithmetic, more and more carefully until the op survives the question."""

from __future__ import annotations

from gradcheck_cli.checks.arithmetic.data import FindWiderForward
from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import widest_dtype


def _run(exam: Examination) -> Outcome:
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


ARITHMETIC = Check("arithmetic", _run, {Premise.RUNS, Premise.SAFE_MEMORY}, [Survey])
