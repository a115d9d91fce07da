"""Looks for in-place work, and has the later checks give such an op fresh copies."""

from __future__ import annotations

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.checks.in_place.data import FindInPlaceWork
from gradcheck_cli.checks.in_place.judge import broken_rules
from gradcheck_cli.checks.in_place.script import overwriting_experiment
from gradcheck_cli.isolation.messages import Failure


def _run(exam: Examination) -> Outcome:
    work = exam.workers.ask(FindInPlaceWork(exam.point))
    if isinstance(work, Failure):
        return Outcome([diagnose_failure(work, exam.point)])
    if not (work.overwrites or work.second_backward):
        return Outcome()
    refusal = work.second_backward if isinstance(work.second_backward, Failure) else None
    notes = [f"The op refuses a second backward through one graph: {headline(refusal)}"] if refusal else []
    return Outcome(
        broken_rules(exam.point, work), notes, adapt=lambda point: point.wrapped(shielded=True).unbatched()
    )


IN_PLACE = Check(
    "in-place work",
    _run,
    {Premise.RUNS, Premise.SAFE_MEMORY},
    experiment=overwriting_experiment,
)
