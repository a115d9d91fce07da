"""Is the gradient wrong, confirmed, or beyond what the measurements can settle?"""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.derivative.data import (
    Confirmed,
    Derivative,
    Discrepancy,
    InputReading,
    NonFinite,
    Pattern,
)
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.messages import Point
from gradcheck_cli.model import Finding
from gradcheck_cli.phrases import apart, count, number, percent
from gradcheck_cli.tolerances import GROSS_ERROR, allowed_error

_ZERO = 1e-4  # with no other gradient to compare with, a slope under this counts as zero

_SETTLES = (
    "To settle it, let the op run in float64, name a plain-torch reference, "
    "or use smaller or better scaled inputs."
)
_WITNESSES = {"float64": "the op's own float64 forward", "reference": "the reference's float64 forward"}
_MOST_INPUTS = 3  # that one seed's findings name


def _claim(found: Discrepancy, pattern: Pattern, order: str) -> str:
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
        "other": f"{subject} is off by {percent(share)} of its largest entry.",
    }[pattern.kind]


def _extent(pattern: Pattern) -> list[str]:
    if pattern.bad is None or pattern.of is None or pattern.of == 1:
        return []
    if pattern.bad == pattern.of:
        return [f"All {pattern.of:,} of its elements are off."]
    border = ", on the border only" if pattern.border else ""
    return [
        f"{pattern.bad:,} of its {pattern.of:,} elements {'is' if pattern.bad == 1 else 'are'} off{border}."
    ]


def diagnose_discrepancy(point: Point, found: Discrepancy, max_error: float) -> Finding:
    second = point.order == 2
    pattern = found.pattern or Pattern("other")
    analytic, slope = apart(found.analytic, found.slope)
    evidence = [
        f"At {found.place} = {number(found.value, 6)}, output element {found.output}: "
        f"backward gives {analytic}, "
        f"and the slope is {slope} ± {number(found.bar, 1)}.",
        *_extent(pattern),
        f"At least {percent(found.proven)} of the largest entry is proven error; max_error and "
        f"{found.format.name} rounding allow {percent(allowed_error(found.format, max_error))}.",
    ]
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
    if pattern.kind == "flat":
        evidence.append(
            "If that is a straight-through estimator, it is no derivative by design: raise max_error."
        )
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
        output=found.output,
        curve=found.curve,
        input_map=found.input_map,
        jacobian_map=found.jacobian_map,
        conditions={
            "error": found.proven * found.scale,
            "limit": allowed_error(found.format, max_error) * found.scale,
            "witness": found.witness,
            "moved": bool(found.moved),
            "distance": found.moved,
            "in_float64": found.in_float64,
        },
    )


def diagnose_non_finite(point: Point, found: NonFinite) -> Finding:
    at = f"At {found.place} = {number(found.value, 6)}, backward gives {found.analytic}"
    if found.slope is None:
        evidence = [f"{at}, and the forward has no finite slope in this dtype there either."]
        return finding(
            "error", "domain", "The inputs lie on the edge of the op's domain.", evidence, point, found.place
        )
    evidence = [
        f"{at}, while the forward is finite and its steepest slope is {number(found.slope)}.",
        f"{count(found.count, 'element')} of the gradients {'is' if found.count == 1 else 'are'} not finite.",
    ]
    summary = f"The gradient of {found.place.name} is not finite where the true one is."
    return finding("wrong-gradient", "non-finite", summary, evidence, point, found.place)


def convictions(point: Point, derivative: Derivative, max_error: float) -> list[Finding]:
    """Returns what one point proves against the op, or against its inputs."""
    if not derivative.forward_finite:
        evidence = [f"The output holds NaN or infinity on seed {point.seed}, before any step is taken."]
        return [finding("error", "domain", "The forward itself is not finite.", evidence, point)]
    if spread := derivative.unrepeatable:
        summary = "The backward now and then gives another result, as when an update is lost."
        evidence = [
            f"Measured twice, the Jacobian differs by {percent(spread.relative)} of its largest entry "
            f"at {spread.place}.",
            "That is far more than rounding, and too rare to show in a few dozen repeats.",
        ]
        limit = {"limit": spread.format.reordering}
        return [finding("nondeterminism", "race", summary, evidence, point, spread.place, conditions=limit)]
    if derivative.non_finite:
        return [diagnose_non_finite(point, derivative.non_finite)]
    proven = [found for reading in derivative.readings if (found := reading.conviction(max_error))]
    proven.sort(
        key=lambda found: (not found.severed, found.place.name.startswith("grad_output"), -found.proven)
    )
    return [
        diagnose_discrepancy(point, found, max_error)
        for found in proven[: 1 if proven and proven[0].severed else _MOST_INPUTS]
    ]


def _too_noisy(point: Point, reading: InputReading, hidden: str) -> Finding:
    evidence = [f"The error bars on its finite differences in {point.dtype} would hide {hidden}.", _SETTLES]
    return finding(
        "inconclusive",
        None,
        f"The gradient of {reading.place.name} cannot be confirmed.",
        evidence,
        point,
        reading.place,
    )


def confirm(derivatives: Mapping[int, Derivative], point: Point, max_error: float) -> Outcome:
    """Returns what the seeds that convicted nothing say together."""
    findings: list[Finding] = []
    notes: list[str] = []
    overall: float | None = None
    by_input: dict[str, list[InputReading]] = {}
    for seed, derivative in derivatives.items():
        for reading in derivative.readings:
            by_input.setdefault(reading.place.name, []).append(reading)
            if reading.doubts:
                evidence = [
                    f"On seed {seed}, finite differences disagree with it, "
                    "but a closer look proves no error.",
                    _SETTLES,
                ]
                summary = f"The gradient of {reading.place.name} is in doubt."
                findings.append(finding("inconclusive", None, summary, evidence, point, reading.place))
    largest = max((r.scale for readings in by_input.values() for r in readings if not r.zero), default=0.0)
    for name, readings in by_input.items():
        telling = [reading for reading in readings if not reading.zero]
        resolution = statistics.median_low(reading.resolution for reading in telling or readings)
        if telling and resolution > max(GROSS_ERROR, 2 * max_error):
            hidden = f"an error of {percent(resolution)}" if resolution < 1 else "any error"
            findings.append(_too_noisy(point, telling[0], hidden))
        elif telling:
            overall = max(overall or 0.0, resolution, max_error)
        elif resolution > (GROSS_ERROR * largest or _ZERO):
            findings.append(
                _too_noisy(
                    point, readings[0], f"a slope of {number(resolution, 2)}, and the backward gives zero"
                )
            )
        elif point.order == 1:
            notes.append(
                f"The gradient of {name} is zero everywhere on these inputs, and rightly so: "
                "its check proves little."
            )
    if by_input and not largest and point.order == 2:
        notes.append("The second derivative is zero everywhere on these inputs, so its check proves little.")
    singles = [
        r.single_entry for readings in by_input.values() for r in readings if r.single_entry is not None
    ]
    if singles and overall is not None:
        single = max(*singles, max_error)
        seen = (
            f"an error of {percent(single)} in one typical entry would have shown"
            if single < 1
            else "an error in a single entry could have gone unseen"
        )
        notes.append(
            f"The Jacobian is too large for stock {point.stock_check}, "
            f"so random projections were checked: {seen}."
        )
    return Outcome(findings, notes, [] if findings else [Confirmed()], resolution=overall)
