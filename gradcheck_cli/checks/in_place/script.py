"""The stand-alone script for an overwritten argument."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.model import Finding, OpResult
from gradcheck_cli.plan import OpPlan


def overwriting_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if finding.rule not in ("overwrites-input", "overwrites-cotangent"):
        return None
    return Experiment(
        "return overwrites(case(SEED))", "It compares the op's arguments before and after a call."
    )
