"""Weighs the seeds that convicted nothing: is the gradient confirmed, and how finely?"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.derivative.data import Derivative, InputReading
from gradcheck_cli.checks.facts import Confirmed
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.formats import Format, widest_dtype
from gradcheck_cli.rounding.tolerances import (
    GROSS_ERROR,
    LIMIT_MARGIN,
    NEGLIGIBLE,
    NOISE_MARGIN,
    allowed_error,
)

_ZERO = 1e-4  # with no other gradient to compare with, a slope under this counts as zero


def _remedy(point: Point) -> str | None:
    is_widest = point.dtype == widest_dtype(point.dtype)
    return "Use random inputs with values near 1, and keep every step in float64." if is_widest else None


def _too_noisy(point: Point, reading: InputReading, hidden: str) -> Finding:
    evidence = [f"In {point.dtype}, finite differences are so noisy here that they would hide {hidden}."]
    summary = f"The gradient of {reading.place.name} cannot be confirmed."
    conditions: Conditions = {"subject": f"noise in {reading.place.name}", "too_noisy": True}
    return finding(
        "inconclusive",
        None,
        summary,
        evidence,
        point,
        reading.place,
        remedy=_remedy(point),
        conditions=conditions,
    )


def _obligations(derivatives: Iterable[Derivative], doubts: Sequence[Finding]) -> list[Obligation]:
    """Returns one for each input, but for those in doubt, which their findings stand for."""
    ends: dict[str, tuple[Status, str]] = {}
    for derivative in derivatives:
        for name in derivative.empty:
            ends.setdefault(
                name, (Status.NOT_APPLICABLE, "it is empty, or no output has a number to differentiate")
            )
        ends |= {reading.place.name: (Status.CHECKED, "") for reading in derivative.readings}
    doubted = {found.input for found in doubts}
    return [Obligation(f"the gradient of {name}", *end) for name, end in ends.items() if name not in doubted]


def confirm(
    derivatives: Mapping[int, Derivative], point: Point, max_error: float, rounding: Format
) -> Outcome:
    """Returns what the seeds that convicted nothing say together."""
    findings: list[Finding] = []
    notes: list[str] = []
    overall: float | None = None
    by_input: dict[str, list[InputReading]] = {}
    for seed, derivative in derivatives.items():
        for reading in derivative.readings:
            by_input.setdefault(reading.place.name, []).append(reading)
            if reading.doubts:
                evidence = [f"On seed {seed}, finite differences disagree with it, but prove no error."]
                summary = f"The gradient of {reading.place.name} is in doubt."
                subject = f"doubt about {reading.place.name}"
                findings.append(
                    finding(
                        "inconclusive",
                        None,
                        summary,
                        evidence,
                        point,
                        reading.place,
                        subject=subject,
                        remedy=_remedy(point),
                    )
                )
    largest = max((r.scale for readings in by_input.values() for r in readings if not r.zero), default=0.0)
    for name, readings in by_input.items():
        telling = [reading for reading in readings if not reading.zero]
        uncertainty = statistics.median_low(reading.uncertainty for reading in telling or readings)
        # Any one seed convicts. Where none was measured for it, the proof's own error bars are guessed high.
        guess = NOISE_MARGIN * (uncertainty + allowed_error(rounding, max_error))
        claimed = min(filter(None, (reading.resolution for reading in telling)), default=guess)
        resolution = max(uncertainty, claimed) if telling else uncertainty
        if telling and resolution > max(GROSS_ERROR, LIMIT_MARGIN * max_error) / max(
            1 - max_error, NEGLIGIBLE
        ):
            hidden = f"an error of {percent(resolution)}" if resolution < 1 else "any error"
            findings.append(_too_noisy(point, telling[0], hidden))
        elif telling:
            overall = max(overall or 0.0, claimed)
        elif resolution > (GROSS_ERROR * largest or _ZERO):
            findings.append(
                _too_noisy(
                    point, readings[0], f"a slope of {number(resolution, 2)}, and the backward gives zero"
                )
            )
        elif point.order == 1:
            notes.append(
                f"The gradient of {name} is rightly zero everywhere here, so its check proves little."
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
            f"The Jacobian is too large to check whole, so random projections of it were checked: {seen}."
        )
    facts = [] if findings else [Confirmed({seed for seed, each in derivatives.items() if each.readings})]
    return Outcome(
        findings, notes, facts, resolution=overall, obligations=_obligations(derivatives.values(), findings)
    )
