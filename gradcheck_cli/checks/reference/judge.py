"""Decides what a comparison proves against the op, or against its reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.facts import Confirmed
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.reference.data import Compared, Doubt, ResultReading
from gradcheck_cli.isolation.messages import Failure, Place, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Size, Status
from gradcheck_cli.results.phrases import apart, count, percent
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR

# The claim and its reason.
_DOUBTS: dict[Doubt, tuple[str, str]] = {
    "like-native": (
        "The reference is unstable in {dtype}, or computes another function there.",
        "Its {name} in {dtype} is the op's, and not its own in float64. Both may be wrong.",
    ),
    "control": (
        "The {name} is outside its error bars, but so is the reference's own in {dtype}.",
        "So rounding costs more here than was estimated, or both lose precision. "
        "A reference that computes in float32 would show which.",
    ),
    "torch-sum": (
        "The {name} is off because torch's own indexing adds up repeated indices in {dtype}.",
        "With those sums in float32 it is right. Index a float32 copy: x.float()[index].to(x.dtype).",
    ),
    "no-rerun": (
        "The {name} is outside its error bars, by no more than a kernel's own rounding may explain.",
        "The kernel could not be run again, which would tell the two apart.",
    ),
    "constant": (
        "The {name} is off by what 16-bit steps lose where they cancel, on an input that needs no gradient.",
        "If that input is data, its own rounding costs as much: let it require grad, and check again. "
        "If it is exact, as a coordinate or a position is, keep those steps in float32.",
    ),
}


def against_reference(
    point: Point, subject: str, summary: str, evidence: list[str], place: Place | None = None
) -> Finding:
    """Returns a finding that the reference cannot vouch for the op."""
    known: Conditions = {"witness": "reference"}
    return finding(
        "inconclusive", "reference", summary, evidence, point, place, subject=subject, conditions=known
    )


def reference_failed(point: Point, failure: Failure) -> Finding:
    how = "raised an exception" if failure.kind == "exception" else "did not return"
    evidence = [headline(failure), "It is run on the op's own inputs, cast to float64."]
    found = against_reference(point, failure.kind, f"The reference {how}.", evidence)
    return replace(found, location=failure.location)


def not_a_derivative(point: Point, place: Place, gradient: float, slope: float) -> Finding:
    given, measured = apart(gradient, slope)
    evidence = [
        f"Along a random direction in float64, its gradient gives {given} and its slope is {measured}.",
        "A detach, a no_grad or a custom backward in it would do that. "
        "So the op's gradient was compared with finite differences instead.",
    ]
    summary = f"The reference's own gradient of {place.name} is not the derivative of its forward."
    return against_reference(point, f"own gradient of {place.name}", summary, evidence, place)


def doubted(point: Point, name: str, doubt: Doubt, evidence: list[str]) -> Finding:
    """Returns the finding for a disagreement that proves nothing."""
    summary, why = (text.format(name=name, dtype=point.dtype) for text in _DOUBTS[doubt])
    return against_reference(point, f"{doubt}: {name}", summary, [why, *evidence])


def wrong_shape(point: Point, name: str, own: list[int], theirs: list[int]) -> Finding:
    summary = "The outputs do not have the reference's shapes."
    evidence = [f"The {name} has the shape {own}, and the reference's has {theirs}."]
    known: Conditions = {"witness": "reference", "result": ""}
    return finding("wrong-output", "contract", summary, evidence, point, conditions=known)


def detached_output(point: Point, output: str, place: Place) -> Finding:
    """`place` is the first input that the reference's output depends on."""
    summary = f"The {output} has no gradient, and the reference's has one."
    evidence = [
        f"It does not require grad, so a loss that uses it sends nothing back to {place.name}.",
        "If it is only there to be logged or saved, detach it in the reference too.",
    ]
    known: Conditions = {"disagreement": "detached", "detached": output, "witness": "reference"}
    found = finding("wrong-gradient", "value", summary, evidence, point, place, conditions=known)
    return replace(found, rule="stop-gradient", size=Size(1.0))


def convictions(point: Point, compared: Compared) -> list[Finding]:
    """Returns what one seed shows, against the op or against the reference."""
    found = [reading.disagreement for reading in compared.readings if reading.disagreement]
    if compared.reference_draws and any(each.verdict == "wrong-output" for each in found):
        why = "With the same seed they draw different ones, or draw differently in float64."
        summary = "The op or its reference draws random numbers."
        unlike = against_reference(point, "draws", summary, [why, found[0].summary])
        return [replace(unlike, conditions=unlike.conditions | {"draws": True})]
    if undefined := next((reading for reading in compared.readings if reading.undefined), None):
        summary = "The reference gives NaN or infinity on these inputs."
        evidence = [f"{count(undefined.undefined, 'element')} of its {undefined.name}, in float64."]
        found.append(against_reference(point, "non-finite", summary, evidence))
    return found


def obligations(compared: Compared) -> list[Obligation]:
    """Returns what became of each output and each gradient."""
    lacking, raised = (
        "the reference does not return it",
        "the op raised an error for a loss of that output alone",
    )
    return [
        *(Obligation(f"the {each.name}", Status.CHECKED) for each in compared.readings if not each.is_part),
        *(Obligation(f"the {name}", Status.FAILED, lacking) for name in compared.lacking),
        *(
            Obligation(f"the gradient through {name}", Status.FAILED, raised)
            for name in compared.not_pulled_alone
        ),
    ]


def _format_notes(point: Point, seeds: Sequence[Compared]) -> list[str]:
    """Returns notes on the results that were allowed coarser rounding than their dtype has."""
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


def _notes_on(name: str, readings: Sequence[ResultReading], dtype: str) -> Iterator[str]:
    """Yields what is worth knowing of one result that agrees on every seed."""
    if noisy := [reading.relative_error for reading in readings if reading.own_noise]:
        yield (
            f"The {name} is noisier than a plain version's, at {percent(max(noisy))}. "
            "That is the op's own rounding: it changes when the inputs move slightly, and averages out."
        )
    if (native := max(reading.native_relative_error for reading in readings)) > BEYOND_ROUNDING:
        how = f"{percent(native)} off" if native < math.inf else "not finite"
        yield f"The reference is unstable in {dtype}: there its own {name} is {how}."
    if jumps := max(reading.on_jumps for reading in readings):
        why = "rounding makes the reference jump there, as at a tie or a kink"
        yield f"Not judged, since {why}: {count(jumps, 'element')} of the {name}."


def confirm(point: Point, seeds: Sequence[Compared]) -> Outcome:
    """Returns what the seeds say together. Wide bars excuse nothing: the op must also lie close."""
    findings, notes, resolutions = [], [], []
    every = [reading for compared in seeds for reading in compared.readings]
    for name, last in {reading.name: reading for reading in every}.items():
        telling = [reading for reading in every if reading.name == name and reading.resolution is not None]
        if not telling:
            if last.place and not last.is_part:
                notes.append(f"The {name} is rightly zero on these inputs, so its check proves little.")
            continue
        notes += _notes_on(name, telling, point.dtype)
        if (least := min(reading.relative_error for reading in telling)) > GROSS_ERROR:
            evidence = [
                f"The op is {percent(least)} off, but rounding the reference's steps moves it as far.",
                "Better scaled inputs or a wider dtype may also help.",
            ]
            summary = f"The reference is too unstable in {point.dtype} to vouch for the {name}."
            findings.append(against_reference(point, f"unstable: {name}", summary, evidence))
        if last.place:
            resolutions.append(min(reading.resolution or 0.0 for reading in telling))
    notes += _format_notes(point, seeds)
    facts = [] if findings else [Confirmed()]
    return Outcome(findings, notes, facts, resolution=max(resolutions, default=None))
