"""Makes equivalent calls on the first seeds, as far as the first breach."""

from __future__ import annotations

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.contract.advice import advise
from gradcheck_cli.checks.contract.data import CheckContract
from gradcheck_cli.checks.contract.judge import breaches, calls_not_compared, diagnose_breaches, disproved_by
from gradcheck_cli.checks.contract.script import contract_experiment
from gradcheck_cli.checks.facts import WiderForward
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.checks.repeatability.judge import variations
from gradcheck_cli.checks.survey.check import probed_points
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.results.model import Finding, Obligation

_SEEDS = 2


def _run(exam: Examination) -> Outcome:
    limits = exam.fact(WiderForward).arithmetic.format, exam.plan.max_error
    findings: list[Finding] = []
    notes: list[str] = []
    obligations: list[Obligation] = []
    disproves: set[Premise] = set()
    for point in probed_points(exam, _SEEDS):
        reply = exam.workers.ask(CheckContract(point))
        if isinstance(reply, Failure):
            findings.append(diagnose_failure(reply, point, reply.journal[-1] if reply.journal else ""))
            break
        left_out, refusals = calls_not_compared(reply, point)
        obligations += left_out
        notes += refusals
        found = breaches(reply, point, *limits)
        disproves |= disproved_by(found)
        # One finding stands for all breaches, so those that are allowed must not hide the others.
        alone = [(breach, diagnose_breaches(point, [breach], *limits)) for breach in found]
        findings += [own for _, own in alone if exam.plan.allows(own)]
        if rest := [breach for breach, own in alone if not exam.plan.allows(own)]:
            findings.append(diagnose_breaches(point, rest, *limits))
            break
    return Outcome(findings, notes, disproves=disproves, obligations=obligations)


CONTRACT = Check(
    "contract",
    _run,
    needs=[WiderForward],
    # Where equal calls differ, so would equivalent ones.
    applies=lambda exam: not any(variation.unexplained for variation in variations(exam)),
    fix=advise,
    experiment=contract_experiment,
)
