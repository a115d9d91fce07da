"""The stand-alone script for a breach of autograd's rules."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def contract_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if "rule" not in finding.conditions:
        return None
    tolerance = f"tolerance={finding.conditions['limit']:.2g}"
    large = f"{finding.conditions['factor']:g}"
    call = {
        "zero": "ignores_zero(case(SEED))",
        "undefined": "mishandles_none(case(SEED))",
        "sign": f"not_proportional(case(SEED), -1, {tolerance})",
        "scale": f"not_proportional(case(SEED), {large}, {tolerance})",
        "sum": f"not_additive(case(SEED), {tolerance})",
        "cotangent-layout": f"cotangent_layout_matters(case(SEED), {tolerance})",
        "input-layout": f"input_layout_matters(case(SEED), {finding.input!r}, {tolerance})",
        "drawn-layout": f"input_layout_matters(case(SEED), {finding.input!r}, {tolerance})",
        "frozen": f"freezing_matters(case(SEED), {tolerance})",
        "thread": f"thread_matters(case(SEED), {tolerance})",
    }[finding.conditions["rule"]]
    return Experiment(
        f"return {call}", "It makes calls that autograd treats as equivalent, and compares them."
    )
