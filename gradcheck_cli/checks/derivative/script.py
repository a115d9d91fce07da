"""The stand-alone script for a gradient that is wrong or not finite."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, OpResult


def derivative_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment | None:
    if finding.cause in ("non-finite", "domain"):
        return Experiment(
            "return not_finite(case(SEED))", "It looks for NaN and infinity in one forward and backward."
        )
    if "error" not in finding.conditions:
        return None
    conditions = finding.conditions
    case = "case(SEED)"
    if conditions["in_float64"]:
        case = "in_float64(case(SEED), case(SEED).tensors)"
    entry = f"JacobianEntry(input={finding.input!r}, element={finding.element}, output={finding.output})"
    if direction := conditions.get("direction"):
        moving = f"{direction['inputs']}, scale={direction['kind'] == 'scale'}"
        wide = "case(SEED, reference=True)" if conditions["witness"] == "reference" else "case(SEED)"
        wide, output = f"in_float64({wide}, case(SEED).tensors)", finding.output
        if direction.get("all_outputs"):
            case, wide, output = f"summed_by_size({case})", f"summed_by_size({wide})", 0
        precise = f", precise=lambda at: along({wide}, {moving})"
        options = f"tolerance={conditions['limit']:.2g}{precise if conditions['witness'] else ''}"
        return Experiment(
            f"return wrong_value(along({case}, {moving}), JacobianEntry('t', [], {output}), {options})",
            "It moves whole inputs by t - 1, and compares the backward with finite differences in t.",
        )
    precise = {
        None: "",
        "float64": ", precise=lambda at: in_float64(case(SEED), at)",
        "reference": ", precise=lambda at: in_float64(case(SEED, reference=True), at)",
    }[conditions["witness"]]
    options = f"entry, tolerance={conditions['limit']:.2g}{precise}"
    if conditions["moved"]:
        moved = f"moved({case}, {conditions['distance']:.2g}, SEED + n)"
        attempts = f"(wrong_value({moved}, {options}) for n in range(1, 9))"
        call = f"attempts = {attempts}\nreturn next(filter(None, attempts), None)"
    else:
        call = f"return wrong_value({case}, {options})"
    return Experiment(
        f"entry = {entry}\n{call}",
        "It compares the backward with finite differences of the forward, at one entry of the Jacobian and "
        "over a ladder of steps.",
    )
