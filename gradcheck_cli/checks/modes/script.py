"""The stand-alone script for a mode that disagrees with eager mode."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def mode_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    known = finding.conditions
    if not finding.mode or "way" not in known:
        return None
    second = finding.check == "gradgradcheck"
    case = "second_order(make_case(SEED), SEED)" if second else "make_case(SEED)"
    how = f"order={1 + second}, in_place={known['in_place']}, draws={known['pinned']}"
    options = "".join(f", {name}={value!r}" for name, value in known["options"].items())
    where = f", {known['position']}, {known['entry']}, {known['bound']:.3g}" if "position" in known else ""
    lines = [
        f"subject = subject_of({case}, SEED, {how}){'.off_ties()' * known.get('off_ties', False)}",
        f"ways = {finding.mode}_ways(subject{options})",
        f"return differs_from_eager(ways, {known['circumstance']!r}{where})",
    ]
    return Experiment("\n".join(lines), "It calls the op in that mode, and compares it with eager mode.")
