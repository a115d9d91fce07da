"""The stand-alone script for an op that fails at a large size."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def large_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    known = finding.conditions
    if "periods" not in known:
        return None
    size = f"{known['axes']}, {known['periods']}, {known['sums']}"
    return Experiment(
        f"return differs_when_repeated(make_case(SEED), SEED, {size})",
        "It repeats the inputs up to that size, which takes much memory, and compares the results of equal "
        "samples. A fatal signal is the finding itself.",
    )
