"""Makes equivalent calls on the first seeds, as far as the first breach."""

from __future__ import annotations

from gradcheck_cli.checks.arithmetic.data import Witnesses
from gradcheck_cli.checks.base import Check, Examination, Outcome
from gradcheck_cli.checks.contract.advice import advise
from gradcheck_cli.checks.contract.data import CheckContract
from gradcheck_cli.checks.contract.judge import breaches, diagnose_breaches, disproved_by, refusal_notes
from gradcheck_cli.checks.contract.script import contract_experiment
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.checks.repeatability.judge import variations
from gradcheck_cli.checks.survey.check import probed_points
from gradcheck_cli.messages import Failure

_SEEDS = 2


def _run(exam: Examination) -> Outcome:
    limits = exam.fact(Witnesses).arithmetic.format, exam.plan.max_error
    notes: list[str] = []
    for point in probed_points(exam, _SEEDS):
        reply = exam.workers.ask(CheckContract(point))
        if isinstance(reply, Failure):
            return Outcome(
                [diagnose_failure(reply, point, reply.journal[-1] if reply.journal else "")], notes
            )
        notes += refusal_notes(reply)
        if found := breaches(reply, *limits):
            return Outcome([diagnose_breaches(point, found, *limits)], notes, disproves=disproved_by(found))
    return Outcome(notes=notes)


CONTRACT = Check(
    "contract",
    _run,
    needs=[Witnesses],
    # Where equal calls differ, so would equivalent ones.
    applies=lambda exam: not any(variation.unexplained for variation in variations(exam)),
    fix=advise,
    experiment=contract_experiment,
)
