"""Words what one seed proves against the gradient."""

from __future__ import annotations

from gradcheck_cli.checks.derivative.data import (
    Derivative,
    Discrepancy,
    ErrorPattern,
    FaultyNode,
    NonFinite,
)
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import apart, count, number, percent
from gradcheck_cli.rounding.tolerances import allowed_error

_WITNESSES = {"float64": "the op's own float64 forward", "reference": "the reference's float64 forward"}
_MOST_INPUTS = 3  # that one sentence names


def _claim(found: Discrepancy, pattern: ErrorPattern, order: str) -> str:
    subject = f"The {order}gradient of {found.place.name}"
    if found.isolated:
        return f"{subject} is wrong at this very value, and right all around it."
    share = abs(found.analytic - found.slope) / found.scale
    return {
        "zero": f"{subject} is zero where it should not be.",
        "sign": f"{subject} has the wrong sign.",
        "factor": f"{subject} is {apart(pattern.factor or 1.0, 1.0)[0]} times what it should be.",
        "conjugate": f"{subject} is missing a complex conjugate.",
        "flat": f"{subject} is not zero where the forward is flat.",
        "tie": f"{subject} is wrong at a tie: the tied elements' shares do not add up to the whole.",
        "thin": f"{subject} is off by too little to show in one entry, and by {percent(share)} in their sum.",
        "other": f"{subject} is off by {percent(share)}.",
    }[pattern.kind]


def _extent(pattern: ErrorPattern) -> list[str]:
    if pattern.bad is None or pattern.of is None or pattern.of == 1:
        return []
    if pattern.bad == pattern.of:
        return [f"All {pattern.of:,} of its elements are off."]
    border = ", on the border only" if pattern.border else ""
    return [
        f"{pattern.bad:,} of its {pattern.of:,} elements {'is' if pattern.bad == 1 else 'are'} off{border}."
    ]


def _blame(node: FaultyNode | None, lead: str) -> list[str]:
    if node is None or node.alone:
        return []
    return [
        f"{lead} in {node.name}"
        + (f", whose forward is called at {node.called_at}." if node.called_at else ".")
    ]


def _location(node: FaultyNode | None) -> str | None:
    return node.backward_at or node.called_at if node else None


def diagnose_discrepancy(point: Point, found: Discrepancy, max_error: float) -> Finding:
    second = point.order == 2
    pattern = found.pattern or ErrorPattern("other")
    analytic, slope = apart(found.analytic, found.slope)
    where = f"At {found.place} = {number(found.value, 6)}"
    if direction := found.direction:
        change = "t is added to all of" if direction.kind == "shift" else "1 + t multiplies all of"
        tied = f", which keeps {found.place} tied" if pattern.kind == "tie" else ""
        where = f"When {change} {' and '.join(direction.inputs[:_MOST_INPUTS])}{tied}"
        where = where if len(direction.inputs) <= _MOST_INPUTS else f"When {change} every input{tied}"
    summed = direction and direction.all_outputs
    evidence = [
        f"{where}, {'the sum of the absolute outputs' if summed else f'output element {found.output}'}: "
        f"backward gives {analytic}, "
        f"and the slope is {slope} ± {number(found.bar, 1)}.",
        *_extent(pattern),
        f"The error is at least {percent(found.proven)}, measured against the entries around it. max_error "
        f"and {found.format.name} rounding allow {percent(allowed_error(found.format, max_error))}.",
    ]
    evidence += _blame(found.node, "The error arises")
    if found.backward_draws:
        evidence.append("The backward draws random numbers, and not the ones that the forward drew.")
    if found.witness:
        evidence.append(
            f"The slope is that of {_WITNESSES[found.witness]}, which matches this dtype's within its noise."
        )
    if found.in_float64:
        evidence.append(
            f"These figures are from the op's float64 run. Its {point.dtype} run gives the same gradient."
        )
    if found.moved:
        evidence.append("The inputs as drawn hide this behind a kink or a zero, so they were moved a little.")
    surrogate = found.surrogate and not (second or found.severed)
    if surrogate:
        evidence.append("The forward is flat or the identity, as that of a surrogate gradient is.")
    cause, summary = "value", _claim(found, pattern, "second-order " if second else "")
    if found.severed:
        cause = "contract"
        summary = (
            "The op has no second derivative: its backward is once_differentiable, "
            "or is not built from differentiable ops."
            if second
            else "The output does not require grad, though it depends on the input: the graph is cut."
        )
    return finding(
        "wrong-gradient",
        cause,
        summary,
        evidence,
        point,
        found.place,
        location=_location(found.node),
        output=found.output,
        rule="surrogate" if surrogate else None,
        size=Size(
            float(abs(found.analytic - found.slope) / found.scale),
            pattern.bad / pattern.of if pattern.bad and pattern.of else None,
        ),
        curve=found.curve,
        input_map=found.input_map,
        jacobian_map=found.jacobian_map,
        conditions={
            "error": found.proven * found.scale,
            "limit": allowed_error(found.format, max_error) * found.scale,
            "witness": found.witness,
            "step": found.step,
            "moved": bool(found.moved),
            "distance": found.moved,
            "in_float64": found.in_float64,
            "direction": {**vars(direction), "inputs": list(direction.inputs)} if direction else None,
            "pattern": "random" if found.backward_draws else "isolated" if found.isolated else pattern.kind,
        },
    )


def diagnose_non_finite(point: Point, found: NonFinite) -> Finding:
    at = f"At {found.place} = {number(found.value, 6)}, backward gives {found.analytic}"
    if found.slope is None:
        evidence = [f"{at}, and the forward has no finite slope in this dtype there either."]
        return finding(
            "error",
            "domain",
            "The inputs lie on the edge of the op's domain.",
            evidence,
            point,
            found.place,
            subject="edge",
        )
    evidence = [
        f"{at}, while the forward is finite and its steepest slope is {number(found.slope)}.",
        f"{count(found.count, 'element')} of the gradients {'is' if found.count == 1 else 'are'} not finite.",
    ]
    evidence += _blame(found.node, "It begins")
    summary = f"The gradient of {found.place.name} is not finite where the true one is."
    return finding(
        "wrong-gradient",
        "non-finite",
        summary,
        evidence,
        point,
        found.place,
        location=_location(found.node),
        size=Size(None, found.extent),
    )


def convictions(point: Point, derivative: Derivative, max_error: float) -> list[Finding]:
    """Returns what one point proves against the op, or against its inputs."""
    if not derivative.forward_finite:
        evidence = [f"The output holds NaN or infinity on seed {point.seed}, before any step is taken."]
        return [
            finding(
                "error", "domain", "The forward itself is not finite.", evidence, point, subject="forward"
            )
        ]
    if spread := derivative.unrepeatable:
        summary = "The backward now and then gives another result, as when an update is lost."
        evidence = [
            f"Measured twice, the Jacobian differs by {percent(spread.relative)} of its largest entry "
            f"at {spread.place}.",
            "That is far more than rounding, and too rare to show in a few dozen repeats.",
        ]
        limit: Conditions = {"limit": spread.format.reordering}
        return [finding("nondeterminism", "race", summary, evidence, point, spread.place, conditions=limit)]
    if derivative.non_finite:
        return [diagnose_non_finite(point, derivative.non_finite)]
    proven = [found for reading in derivative.readings if (found := reading.conviction(max_error))]
    proven.sort(
        key=lambda found: (not found.severed, found.place.name.startswith("grad_output"), -found.proven)
    )
    # At the second order a cut graph is one fault of the backward, whichever inputs show it.
    is_one_fault = point.order == 2 and proven and proven[0].severed
    return [
        diagnose_discrepancy(point, found, max_error) for found in (proven[:1] if is_one_fault else proven)
    ]
