"""Makes equivalent calls on the first seeds, as far as the first breach."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.contract.data import AccumulateTwice, CheckContract, RuleTrial
from gradcheck_cli.checks.contract.judge import (
    breaches,
    calls_not_compared,
    diagnose_breaches,
    spoils_jacobian,
)
from gradcheck_cli.checks.contract.script import contract_experiment
from gradcheck_cli.checks.facts import Varies, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.rounding.tolerances import breach_limit

_SEEDS = 2


def _run(exam: Examination) -> Outcome:
    limits = exam.fact(WiderForward).arithmetic.format, exam.plan.max_error
    findings, trials, spoilt = [], list[RuleTrial](), False
    for point in exam.probed_points(_SEEDS):
        reply = exam.workers.ask(CheckContract(point))
        if isinstance(reply, Failure):
            findings.append(diagnose_failure(reply, point, reply.journal[-1] if reply.journal else ""))
            break
        trials += reply
        found = breaches(reply, point, *limits)
        spoilt |= any(map(spoils_jacobian, found))
        # One finding stands for all breaches, so those that are allowed must not hide the others.
        alone = [(breach, diagnose_breaches(point, [breach], *limits)) for breach in found]
        findings += [own for _, own in alone if exam.plan.allows(own)]
        if rest := [breach for breach, own in alone if not exam.plan.allows(own)]:
            findings.append(diagnose_breaches(point, rest, *limits))
            break
    disproves = {Premise.HAS_JACOBIAN} if spoilt else set()
    return replace(calls_not_compared(trials, exam.point), findings=findings, disproves=disproves)


def _accumulate(exam: Examination) -> Outcome:
    """Holds a backward that fills `.grad` itself to autograd's rule that gradients add up."""
    limit = breach_limit(exam.fact(WiderForward).arithmetic.format, exam.plan.max_error)
    reply = exam.workers.ask(AccumulateTwice(exam.point, limit))
    return Outcome([diagnose_failure(reply, exam.point)] if isinstance(reply, Failure) else reply)


CONTRACT = Check(
    "contract",
    _run,
    needs=[WiderForward],
    # Where equal calls differ, so would equivalent ones.
    applies=lambda exam: Varies.BEYOND_ROUNDING not in exam.facts(Varies),
    experiment=contract_experiment,
)
ACCUMULATION = Check(
    "accumulation",
    _accumulate,
    {Premise.RUNS, Premise.SAFE_MEMORY, Premise.HAS_JACOBIAN, Premise.REPEATS},
    [WiderForward],
    lambda exam: exam.point.wrappers.through_grad,
)
