"""The stand-alone script for a failing test with no defect behind it."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment, own_test
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def stock_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    caveat = {
        "precision": "That is the test's fault: the gradient is right.",
        "inconclusive": "Whichever way that ends, it does not settle whether the gradient is right.",
    }.get(finding.verdict)
    body = f"return raises(lambda: {own_test(plan, op, finding)})"
    return Experiment(body, f"It runs torch's own check. {caveat}") if caveat else None
