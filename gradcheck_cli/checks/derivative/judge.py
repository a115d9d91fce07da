"""Turns the errors that one seed proves into findings: the claim, the remedy and the evidence."""

from __future__ import annotations

import math

from gradcheck_cli.checks.derivative.data import (
    Derivative,
    Discrepancy,
    ErrorPattern,
    FaultyNode,
    NonFinite,
)
from gradcheck_cli.checks.findings import PATTERN_REMEDIES, backward_of, finding
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import apart, count, listed, number, percent, times_off
from gradcheck_cli.rounding.tolerances import allowed_error

_WIDER_FORWARDS = {"float64": "the op's own float64 forward", "reference": "the reference's float64 forward"}
_MOST_INPUTS = 3  # that one sentence names
_NEAR_ZERO = 0.1  # of the typical entry: an error relative to a smaller slope would mislead
_ROUGH = 0.1  # of the error: with a wider error bar, the claim says "about"
_REMEDIES = PATTERN_REMEDIES | {
    "random": "Save the forward's random mask on ctx. Or save the generator's state there, and restore it "
    "before you recompute.",
    "zero": "Look for a forgotten term, a None in place of a gradient, or a detach.",
    "conjugate": "Multiply grad_output by the conjugate of the derivative.",
    "flat": "Return zero where the forward is flat.",
    "isolated": "Look at the branch that handles this very value: a mask, a clamp or an equality test.",
    "thin": "Look for a small term that every element shares, such as label smoothing's or a mean's.",
}
_SEVERED = {  # by the order of the derivative: the claim and the remedy
    1: (
        "The output does not require grad, though it depends on the input: the graph is cut.",
        "Look for detach(), .data, no_grad or numpy. Call a kernel from an autograd.Function.",
    ),
    2: (
        "The op has no second derivative: its backward is once_differentiable, "
        "or is not built from differentiable ops.",
        "If you need one, write the backward in torch ops, or as an autograd.Function of its own.",
    ),
}


def _relative_to(found: Discrepancy) -> tuple[float, str]:
    """Returns the size that errors are given as a share of, with words for it if it is not the true slope."""
    if abs(found.slope) >= _NEAR_ZERO * found.scale:
        return abs(found.slope), ""
    return found.scale, f" of a typical entry ({number(found.scale, 2)})"


def _is_rough(found: Discrepancy) -> bool:
    return found.bar > _ROUGH * abs(found.analytic - found.slope)


def _how_many(pattern: ErrorPattern) -> str:
    return f"{pattern.bad:,} of its {pattern.of:,} elements"


def _claim(found: Discrepancy, pattern: ErrorPattern, order: int) -> str:
    gradient = f"{'second-order ' if order == 2 else ''}gradient of {found.place.name}"
    if found.isolated:
        return f"The {gradient} is wrong at exactly {number(found.value, 6)}, and right just beside it."
    factor = {"zero": 0.0, "sign": -1.0}.get(pattern.kind, pattern.factor)
    if factor is not None:
        off = times_off(factor, roughly=_is_rough(found))
        if pattern.scope == "terms":
            return f"A term of the {gradient} {off if factor else 'is missing'}."
        where = f" in {_how_many(pattern)}" if pattern.scope == "elements" else ""
        return f"The {gradient} {off}{where}{'' if factor else ' where it should not be'}."
    error, (size, other_size) = abs(found.analytic - found.slope), _relative_to(found)
    share = f"about {percent(error / size, 2)}" if _is_rough(found) else percent(error / size)
    at = f" at {found.place}" if found.place.element and not found.direction else ""
    return {
        "conjugate": f"The {gradient} is missing a complex conjugate.",
        "flat": f"The {gradient} is not zero where the forward is flat.",
        "tie": f"The {gradient} is wrong at a tie: the tied elements' shares do not add up to the whole.",
        "thin": f"The {gradient} has small errors that add up: their sum is off by {share}{other_size}.",
        "other": f"The {gradient} is {'wrong' if other_size else f'{share} off'}{at}.",
    }[pattern.kind]


def _measurement(point: Point, found: Discrepancy, pattern: ErrorPattern) -> str:
    where, output = f"Where {found.place} is {number(found.value, 4)}", f"output element {found.output}"
    if direction := found.direction:
        inputs = listed(direction.inputs, _MOST_INPUTS)
        tied = f", which keeps {found.place} tied" if pattern.kind == "tie" else ""
        where = f"As all of {inputs} is {'shifted' if direction.kind == 'shift' else 'scaled'}{tied}"
        output = "the sum of the absolute outputs" if direction.all_outputs else output
    analytic, slope = apart(found.analytic, found.slope if abs(found.slope) > found.bar else 0.0)
    # An error bar that is lost in the printed digits says nothing.
    bar = f" ± {number(found.bar, 1)}" if found.bar > _ROUGH**2 * abs(found.analytic - found.slope) else ""
    measured = f"the measured slope of {output} is {slope}{bar}"
    return f"{where}, {measured}, but {backward_of(point)} gives {analytic}."


def _extent(pattern: ErrorPattern, name: str) -> str | None:
    is_in_claim = pattern.scope == "elements" and not pattern.border
    if pattern.bad is None or pattern.of in (None, 1) or is_in_claim:
        return None
    if pattern.bad == pattern.of:
        return f"The gradient is wrong for all {pattern.of:,} elements of {name}."
    border = ", on the border only" if pattern.border else ""
    return f"The gradient is wrong for {pattern.bad:,} of the {pattern.of:,} elements of {name}{border}."


def _evidence(point: Point, found: Discrepancy, pattern: ErrorPattern, max_error: float) -> list[str]:
    size, other_size = _relative_to(found)
    proven, limit = (
        share * found.scale / size for share in (found.proven, allowed_error(found.format, max_error))
    )
    lines = [
        "The backward draws random numbers, and not the forward's." if found.backward_draws else None,
        _measurement(point, found, pattern),
        _extent(pattern, found.place.name),
        f"Allowing for noise, the error is at least {percent(proven)}{other_size}. "
        f"In {found.format.name}, up to {percent(limit, 2)} counts as right.",
        *_blame(found.node, "The error arises"),
        found.witness
        and f"The slope is that of {_WIDER_FORWARDS[found.witness]}, which gives the same outputs.",
    ]
    if found.in_float64:
        lines.append(
            f"These figures are from a float64 run. In {point.dtype} the op gives the same gradient."
        )
    if found.moved:
        lines.append("The inputs as given hide this behind a kink or a zero, so they were moved a little.")
    return list(filter(None, lines))


def _blame(node: FaultyNode | None, lead: str) -> list[str]:
    if node is None or node.alone:
        return []
    call = [f"Its forward is called at {node.called_at}."] if node.called_at and node.backward_at else []
    return [f"{lead} in {node.name}.", *call]


def _location(node: FaultyNode | None) -> str | None:
    return node.backward_at or node.called_at if node else None


def diagnose_discrepancy(point: Point, found: Discrepancy, max_error: float) -> Finding:
    pattern, direction = found.pattern or ErrorPattern("other"), found.direction
    kind = "random" if found.backward_draws else "isolated" if found.isolated else pattern.kind
    evidence = _evidence(point, found, pattern, max_error)
    surrogate = found.surrogate and point.order == 1 and not found.severed
    if surrogate:
        evidence.insert(0, "The forward is flat or the identity, so this looks like a surrogate gradient.")
    summary, remedy = (
        _SEVERED[point.order] if found.severed else (_claim(found, pattern, point.order), _REMEDIES.get(kind))
    )
    return finding(
        "wrong-gradient",
        "contract" if found.severed else "value",
        summary,
        evidence,
        point,
        found.place,
        location=_location(found.node),
        remedy=remedy,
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
            "distance": found.moved,
            "in_float64": found.in_float64,
            "direction": {**vars(direction), "inputs": list(direction.inputs)} if direction else None,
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
        f"{at}, but the forward is finite and no slope there exceeds {number(found.slope)}.",
        f"{count(found.count, 'element')} of the gradients {'is' if found.count == 1 else 'are'} not finite.",
    ]
    evidence += _blame(found.node, "It begins")
    what = "NaN" if math.isnan(found.analytic) else "infinite"
    summary = f"The gradient of {found.place.name} is {what}, and should be finite."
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
    proven = [found for reading in derivative.readings if (found := reading.proven_error(max_error))]
    proven.sort(
        key=lambda found: (not found.severed, found.place.name.startswith("grad_output"), -found.proven)
    )
    # At the second order a cut graph is one fault of the backward, whichever inputs show it.
    is_one_fault = point.order == 2 and proven and proven[0].severed
    return [
        diagnose_discrepancy(point, found, max_error) for found in (proven[:1] if is_one_fault else proven)
    ]
