"""The stand-alone script for an overwritten argument."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def overwriting_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if finding.rule not in ("overwrites-input", "overwrites-cotangent"):
        return None
    return Experiment(
        "return overwrites(case(SEED))", "It compares the op's arguments before and after a call."
    )
