"""Decides what a comparison proves against the op, or against its reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.facts import Confirmed
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.reference.data import (
    Compared,
    Detached,
    Disagreement,
    NotADerivative,
    ResultReading,
)
from gradcheck_cli.checks.reference.wording import REMEDIES, claim, evidence_for, pattern_of, title_of
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Size, Status
from gradcheck_cli.results.phrases import apart, count, percent
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR


@dataclass(frozen=True)
class Agreed:
    """A fact: on this seed the op was compared, and nothing was proven against it."""

    compared: Compared


def against_reference(
    point: Point, subject: str, summary: str, evidence: list[str], location: str | None = None
) -> Finding:
    return finding(
        "inconclusive",
        "reference",
        summary,
        evidence,
        point,
        subject=subject,
        location=location,
        conditions={"witness": "reference"},
    )


def reference_failed(point: Point, failure: Failure) -> Finding:
    how = "raised an exception" if failure.kind == "exception" else "did not return"
    evidence = [headline(failure), "It is run on the op's own inputs, cast to float64."]
    return against_reference(point, failure.kind, f"The reference {how}.", evidence, failure.location)


def not_a_derivative(point: Point, found: NotADerivative) -> Finding:
    analytic, slope = apart(found.analytic, found.slope)
    evidence = [
        f"Along a random direction in float64, its gradient gives {analytic} and its slope is {slope}.",
        "A detach, a no_grad or a custom backward in it would do that. "
        "So the op's gradient was compared with finite differences instead.",
    ]
    summary = f"The reference's own gradient of {found.place.name} is not the derivative of its forward."
    return replace(
        against_reference(point, f"own gradient of {found.place.name}", summary, evidence),
        input=found.place.name,
        input_index=found.place.argument,
    )


def _doubtful(point: Point, name: str, found: Disagreement, evidence: list[str]) -> Finding:
    summary, why = {
        "like-native": (
            f"The reference is unstable in {point.dtype}, or computes another function there.",
            f"Its {name} in {point.dtype} is the op's, and not its own in float64. Both may be wrong.",
        ),
        "control": (
            f"The {name} is outside its error bars, but so is the reference's own in {point.dtype}.",
            "So rounding costs more here than was estimated, or both lose precision. "
            "A reference that computes in float32 would show which.",
        ),
        "torch-sum": (
            f"The {name} is off because torch's own indexing adds up repeated indices in {point.dtype}.",
            "With those sums in float32 it is right. Index a float32 copy: x.float()[index].to(x.dtype).",
        ),
        "no-rerun": (
            f"The {name} is outside its error bars, by no more than a kernel's own rounding may explain.",
            "The kernel could not be run again, which would tell the two apart.",
        ),
    }[str(found.doubt)]
    return against_reference(point, f"{found.doubt}: {name}", summary, [why, *evidence])


def _finding(point: Point, reading: ResultReading, found: Disagreement, max_error: float) -> Finding:
    evidence = evidence_for(reading, found, max_error)
    if found.doubt:
        return _doubtful(point, title_of(reading), found, evidence)
    return finding(
        "wrong-gradient" if reading.place else "wrong-output",
        "non-finite" if found.kind == "non-finite" else "value",
        claim(reading, found),
        evidence,
        point,
        reading.place and replace(reading.place, element=found.element),
        remedy=REMEDIES[pattern_of(found)],
        input_map=found.region.error_map,
        conditions={
            "result": reading.name,
            "disagreement": pattern_of(found),
            "entry": found.element,
            "bound": found.bound,
            "beyond_bound": abs(found.given - found.truth) > found.bound,
            "relative_error": reading.relative_error,
            "witness": "reference",
            **({"through": [reading.through.position, reading.through.boost]} if reading.through else {}),
        },
        size=Size(found.error, found.region.wrong / math.prod(found.region.shape)),
    )


def detached_output(point: Point, found: Detached) -> Finding:
    evidence = [
        f"It does not require grad, so a loss that uses it sends nothing back to {found.place.name}.",
        "If it is only there to be logged or saved, detach it in the reference too.",
    ]
    summary = f"The {found.output} has no gradient, and the reference's has one."
    return finding(
        "wrong-gradient",
        "value",
        summary,
        evidence,
        point,
        found.place,
        rule="stop-gradient",
        size=Size(1.0),
        conditions={"disagreement": "detached", "detached": found.output, "witness": "reference"},
    )


def convictions(
    point: Point, compared: Compared, max_error: float, *, trust_gradients: bool
) -> list[Finding]:
    """Returns what one seed shows. Without `trust_gradients`, the reference vouches for outputs alone."""
    if compared.reference_failure:
        return [reference_failed(point, compared.reference_failure)]
    if compared.misfit:
        summary = "The outputs do not have the reference's shapes."
        shape: Conditions = {"witness": "reference", "result": ""}
        return [finding("wrong-output", "contract", summary, [compared.misfit], point, conditions=shape)]
    readings = [reading for reading in compared.readings if trust_gradients or not reading.place]
    found = [_finding(point, r, r.disagreement, max_error) for r in readings if r.disagreement]
    if any(each.verdict == "wrong-output" for each in found) and compared.reference_draws:
        evidence = [
            "With the same seed they draw different ones, or draw differently in float64.",
            found[0].summary,
        ]
        unlike = against_reference(point, "draws", "The op or its reference draws random numbers.", evidence)
        return [replace(unlike, conditions=unlike.conditions | {"draws": True})]
    if undefined := next((reading for reading in readings if reading.undefined), None):
        evidence = [f"{count(undefined.undefined, 'element')} of its {undefined.name}, in float64."]
        found.append(
            against_reference(
                point, "non-finite", "The reference gives NaN or infinity on these inputs.", evidence
            )
        )
    return found


def obligations(compared: Compared, *, trust_gradients: bool = True) -> list[Obligation]:
    """Returns what became of each output and each gradient."""
    read = [r.name for r in compared.readings if not r.through and (trust_gradients or not r.place)]
    lacking = "the reference does not return it"
    return [
        *(Obligation(f"the {name}", Status.CHECKED) for name in read),
        *(Obligation(f"the {name}", Status.FAILED, lacking) for name in compared.lacking),
        *(
            Obligation(
                f"the gradient through {name}",
                Status.FAILED,
                "the op raised an error for a loss of that output alone",
            )
            for name in compared.not_pulled_alone
        ),
    ]


def surplus_notes(compared: Compared) -> list[str]:
    surplus = count(compared.surplus, "output")
    return [f"Not compared: {surplus} that the reference has and the op lacks."] if compared.surplus else []


def _format_notes(point: Point, seeds: Sequence[Compared]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for reading in (reading for compared in seeds for reading in compared.readings):
        if reading.format.name != seeds[0].format.name:
            names.setdefault(reading.format.name, {})[reading.name] = None
    notes = [
        f"The {' and the '.join(each)} may carry {narrow} rounding: the op rounds that coarsely there."
        for narrow, each in names.items()
    ]
    if seeds[0].format.name not in point.dtype and not point.dtype.startswith("complex"):
        notes.append(f"The op computes in {seeds[0].format.name}, so it was allowed that much rounding.")
    return notes


def confirm(point: Point, seeds: Sequence[Compared]) -> Outcome:
    """Returns what the seeds say together. Wide bars excuse nothing: the op must also lie close."""
    findings, notes, resolutions = [], [], []
    by_title: dict[str, list[ResultReading]] = {}
    for reading in (reading for compared in seeds for reading in compared.readings):
        by_title.setdefault(title_of(reading), []).append(reading)
    for name, readings in by_title.items():
        telling = [reading for reading in readings if reading.resolution is not None]
        if not telling:
            if readings[0].place and not readings[0].through:
                notes.append(f"The {name} is rightly zero on these inputs, so its check proves little.")
            continue
        if noisy := [reading.relative_error for reading in telling if reading.own_noise]:
            notes.append(
                f"The {name} is noisier than a plain version's, at {percent(max(noisy))}. "
                "That is the op's own rounding: it changes when the inputs move slightly, and averages out."
            )
        if (least := min(reading.relative_error for reading in telling)) > GROSS_ERROR:
            evidence = [
                f"The op is {percent(least)} off, but rounding the reference's steps moves it as far.",
                "Better scaled inputs or a wider dtype may also help.",
            ]
            summary = f"The reference is too unstable in {point.dtype} to vouch for the {name}."
            findings.append(against_reference(point, f"unstable: {name}", summary, evidence))
        if (native := max(reading.native_relative_error for reading in telling)) > BEYOND_ROUNDING:
            how = f"{percent(native)} off" if native < float("inf") else "not finite"
            notes.append(f"The reference is unstable in {point.dtype}: there its own {name} is {how}.")
        if jumps := max(reading.on_jumps for reading in telling):
            notes.append(
                f"Not judged, since rounding makes the reference jump there, as at a tie or a kink: "
                f"{count(jumps, 'element')} of the {name}."
            )
        if readings[0].place:
            resolutions.append(min(reading.resolution or 0.0 for reading in telling))
    notes += _format_notes(point, seeds)
    return Outcome(
        findings, notes, [] if findings else [Confirmed()], resolution=max(resolutions, default=None)
    )
