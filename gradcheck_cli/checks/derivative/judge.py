"""Words each proven error as a finding: the claim, the remedy and the evidence."""

from __future__ import annotations

from collections.abc import Iterable

from gradcheck_cli.checks.derivative.data import Discrepancy, FaultyNode
from gradcheck_cli.checks.findings import PATTERN_REMEDIES, backward_of, finding
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import apart, listed, number, percent, times_off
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
_CUT_GRAPH = {  # by the order of the derivative: the claim and the remedy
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


def diagnose_errors(point: Point, errors: Iterable[Discrepancy], max_error: float) -> list[Finding]:
    """Returns a finding for each input's error: a cut graph first, then the op's own inputs, worst first."""
    errors = sorted(
        errors, key=lambda e: (not e.graph_is_cut, e.place.name.startswith("grad_output"), -e.proven)
    )
    if point.order == 2 and errors and errors[0].graph_is_cut:
        errors = errors[:1]  # a backward that cannot be differentiated is one fault, whichever inputs show it
    return [diagnose_discrepancy(point, found, max_error) for found in errors]


def diagnose_discrepancy(point: Point, found: Discrepancy, max_error: float) -> Finding:
    """Returns the wrong-gradient finding for one proven error."""
    pattern, evidence = found.pattern, _evidence(point, found, max_error)
    kind = "random" if found.backward_is_random else "isolated" if found.isolated else pattern.kind
    cause, summary, remedy, rule = "value", _claim(found, point.order), _REMEDIES.get(kind), None
    if found.graph_is_cut:
        cause, (summary, remedy) = "contract", _CUT_GRAPH[point.order]
    elif found.surrogate and point.order == 1:
        rule = "surrogate"
        evidence.insert(0, "The forward is flat or the identity, so this looks like a surrogate gradient.")
    share_of_elements = pattern.bad / pattern.of if pattern.bad and pattern.of else None
    return finding(
        "wrong-gradient",
        cause,
        summary,
        evidence,
        point,
        found.place,
        location=location_of(found.node),
        remedy=remedy,
        output=found.output,
        rule=rule,
        size=Size(float(abs(found.analytic - found.slope) / found.scale), share_of_elements),
        curve=found.curve,
        input_map=found.input_map,
        jacobian_map=found.jacobian_map,
        conditions=_for_the_script(found, max_error),
    )


def _for_the_script(found: Discrepancy, max_error: float) -> Conditions:
    """Returns what a stand-alone script needs to make the same measurement."""
    direction = found.direction
    return {
        "error": found.proven * found.scale,
        "limit": allowed_error(found.format, max_error) * found.scale,
        "witness": found.wider,
        "step": found.step,
        "distance": found.moved,
        "in_float64": found.in_float64,
        "direction": {**vars(direction), "inputs": list(direction.inputs)} if direction else None,
    }


def _denominator(found: Discrepancy) -> tuple[float, str]:
    """Returns the number that the report's percentages are relative to, and the words that must follow them.

    That is the true slope, with no words. A slope near zero would give a huge percentage, and a typical entry
    is taken in its place.
    """
    if abs(found.slope) >= _NEAR_ZERO * found.scale:
        return abs(found.slope), ""
    return found.scale, f" of a typical entry ({number(found.scale, 2)})"


def _claim(found: Discrepancy, order: int) -> str:
    """Returns the finding's headline, such as "The gradient of x is 1.5 times too large."."""
    gradient = f"{'second-order ' if order == 2 else ''}gradient of {found.place.name}"
    pattern, error = found.pattern, abs(found.analytic - found.slope)
    is_rough = found.bar > _ROUGH * error
    if found.isolated:
        return f"The {gradient} is wrong at exactly {number(found.value, 6)}, and right just beside it."
    if (factor := pattern.factor) is not None:
        off = times_off(factor, roughly=is_rough)
        if pattern.scope == "terms":
            return f"A term of the {gradient} {off if factor else 'is missing'}."
        where = f" in {pattern.bad:,} of its {pattern.of:,} elements" if pattern.scope == "elements" else ""
        return f"The {gradient} {off}{where}{'' if factor else ' where it should not be'}."
    size, of_typical = _denominator(found)
    share = f"about {percent(error / size, 2)}" if is_rough else percent(error / size)
    at = f" at {found.place}" if found.place.element and not found.direction else ""
    return {
        "conjugate": f"The {gradient} is missing a complex conjugate.",
        "flat": f"The {gradient} is not zero where the forward is flat.",
        "tie": f"The {gradient} is wrong at a tie: the tied elements' shares do not add up to the whole.",
        "thin": f"The {gradient} has small errors that add up: their sum is off by {share}{of_typical}.",
        "other": f"The {gradient} is {'wrong' if of_typical else f'{share} off'}{at}.",
    }[pattern.kind]


def _measurement(point: Point, found: Discrepancy) -> str:
    """Returns the sentence that sets the measured slope beside the backward's value."""
    where, output = f"At {found.place} = {number(found.value, 4)}", f"output element {found.output}"
    if direction := found.direction:
        inputs = listed(direction.inputs, _MOST_INPUTS)
        tied = f", which keeps {found.place} tied" if found.pattern.kind == "tie" else ""
        where = f"As all of {inputs} is {'shifted' if direction.kind == 'shift' else 'scaled'}{tied}"
        output = "the sum of the absolute outputs" if direction.all_outputs else output
    analytic, slope = apart(found.analytic, found.slope if abs(found.slope) > found.bar else 0.0)
    # An error bar that is lost in the printed digits says nothing.
    bar = f" ± {number(found.bar, 1)}" if found.bar > _ROUGH**2 * abs(found.analytic - found.slope) else ""
    measured = f"the measured slope of {output} is {slope}{bar}"
    return f"{where}, {measured}, but {backward_of(point)} gives {analytic}."


def _extent(found: Discrepancy) -> str | None:
    """Returns a sentence on how many elements are wrong, unless that is unknown or the headline says it."""
    pattern, name = found.pattern, found.place.name
    is_in_claim = pattern.scope == "elements" and not pattern.border
    if pattern.bad is None or pattern.of in (None, 1) or is_in_claim:
        return None
    if pattern.bad == pattern.of:
        return f"The gradient is wrong for all {pattern.of:,} elements of {name}."
    border = ", on the border only" if pattern.border else ""
    return f"The gradient is wrong for {pattern.bad:,} of the {pattern.of:,} elements of {name}{border}."


def _evidence(point: Point, found: Discrepancy, max_error: float) -> list[str]:
    """Returns the sentences under the headline: what was measured, what is allowed, and how it was found."""
    size, of_typical = _denominator(found)
    proven = found.proven * found.scale / size
    limit = allowed_error(found.format, max_error) * found.scale / size
    lines = [
        "The backward draws random numbers, and not the forward's." if found.backward_is_random else None,
        _measurement(point, found),
        _extent(found),
        f"Allowing for noise, the error is at least {percent(proven)}{of_typical}. "
        f"In {found.format.name}, up to {percent(limit, 2)} counts as right.",
        *name_node(found.node, "The error arises"),
    ]
    if found.wider:
        lines.append(f"The slope is that of {_WIDER_FORWARDS[found.wider]}, which gives the same outputs.")
    if found.in_float64:
        lines.append(
            f"These figures are from a float64 run. In {point.dtype} the op gives the same gradient."
        )
    if found.moved:
        lines.append("The inputs as given hide this behind a kink or a zero, so they were moved a little.")
    return list(filter(None, lines))


def name_node(node: FaultyNode | None, lead: str) -> list[str]:
    """Returns sentences such as "`lead` in MulBackward0", if the op has several autograd nodes."""
    if node is None or node.alone:
        return []
    call = [f"Its forward is called at {node.called_at}."] if node.called_at and node.backward_at else []
    return [f"{lead} in {node.name}.", *call]


def location_of(node: FaultyNode | None) -> str | None:
    """Returns the line to look at: the node's backward if the user wrote it, or else the call."""
    return node.backward_at or node.called_at if node else None
