"""The stand-alone script for results that do not repeat."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment, is_too_large
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult

_RUNS = 200
_RUNS_WHEN_LARGE = 10


def repeats_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if finding.verdict != "nondeterminism":
        return None
    runs = _RUNS_WHEN_LARGE if is_too_large(op, finding) else _RUNS
    limit = f"{finding.conditions.get('limit', 0):.2g}"
    if finding.cause == "state":
        return Experiment(
            f"return history_matters(case(SEED), case(SEED + 1), tolerance={limit})",
            "It makes the same call first in a process and after other calls, and compares the results.",
        )
    if finding.cause == "race":
        return Experiment(
            f"return repeats_differ(pinned(case(SEED), SEED), runs={runs}, tolerance={limit})",
            "It repeats one call with the generators pinned, and looks for more than rounding in the "
            "differences. A race depends on timing, so other hardware may hide it.",
        )
    return Experiment(
        f"return repeats_differ(case(SEED), runs={runs}, tolerance=0)",
        "It repeats one call and compares the results bit for bit. The gradient is right.",
    )
