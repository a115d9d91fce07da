"""The stand-alone script for a disagreement with the reference."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult
from gradcheck_cli.results.phrases import python_number


def reference_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    conditions, result = finding.conditions, finding.conditions.get("result", "")
    if "detached" in conditions:
        return Experiment(
            "return lacks_a_gradient(case(SEED), case(SEED, reference=True))",
            "It runs the op and the reference, and compares which of their outputs require grad.",
        )
    if "result" not in conditions and finding.cause != "reference":
        return None
    if conditions.get("disagreement") in (None, "non-finite"):
        limit = ""
    elif conditions["beyond_bound"]:
        limit = f", entry={tuple(conditions['entry'])}, bound={python_number(conditions['bound'])}"
    else:
        limit = f", relative_error={0.9 * conditions['relative_error']:.3g}"
    if "through" in conditions:
        limit += f", through={tuple(conditions['through'])}"
    return Experiment(
        f"return differs_from(case(SEED), case(SEED, reference=True), SEED, {result!r}{limit})",
        "It runs the op, and the reference in float64 on the same inputs, and compares their results.",
    )
