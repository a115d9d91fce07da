"""Puts one disagreement into words: a claim with the wrong entries' place, a remedy, and the evidence."""

from __future__ import annotations

import math

from gradcheck_cli.checks.findings import PATTERN_REMEDIES
from gradcheck_cli.checks.reference.data import (
    Disagreement,
    Region,
    ResultReading,
    Span,
    shared_error_limit,
)
from gradcheck_cli.results.phrases import apart, number, percent, times_off

REMEDIES = PATTERN_REMEDIES | {
    "zero": "Those entries are never written, or a mask or a None drops their term.",
    "steady": "Look for a missing small term, a wrong count, or a sum in 16 bits that stops growing.",
    "noisy": "Look for a long sum in 16 bits, and accumulate it in float32. Or a small term is missing.",
    "total": PATTERN_REMEDIES["tie"],
    "entries": "Look at the code for those entries: a last block's mask, a bound, a stride or a branch. "
    "If they lie all over, check the formula, and keep its sums in float32.",
    "non-finite": "Look for an exp without the maximum subtracted, 0 * inf, a division by an empty count, "
    "or a square or a sum that overflows the dtype.",
}


def pattern_of(found: Disagreement) -> str:
    if found.factor is None:
        return found.kind
    return "zero" if not found.factor else "sign" if round(found.factor, 2) == -1 else "factor"


def _rounded(factor: float) -> float:
    """Returns the factor with one digit of its distance from 1, and at least three in all."""
    return float(number(factor, max(3, 1 - math.floor(math.log10(1.05 * abs(factor - 1) or 1)))))


def title_of(reading: ResultReading) -> str:
    return f"{reading.name} through {reading.through.name}" if reading.through else reading.name


def claim(reading: ResultReading, found: Disagreement) -> str:
    subject, place = f"The {title_of(reading)}", _where(found.region)
    way = "large" if found.amount > 0 else "small"
    # A gradient has one right value. An output has only the reference's word for it.
    against = "" if reading.place else ", compared with the reference's"
    return {
        "non-finite": f"{subject} is not finite{place}, where the reference's is.",
        "zero": f"{subject} is zero{place}, where the reference's is not.",
        "sign": f"{subject} has the wrong sign{place}.",
        "factor": f"{subject} {times_off(_rounded(found.factor or 1.0))}{place}{against}.",
        "steady": f"{subject} is on average {percent(abs(found.amount))} too {way}{place}{against}.",
        "noisy": f"{subject} is off all over, by more than rounding explains.",
        "total": f"{subject} is wrong at a tie: the tied elements' shares do not add up to the whole.",
        "entries": f"{subject} differs from the reference's{place}.",
    }[pattern_of(found)]


def evidence_for(reading: ResultReading, found: Disagreement, max_error: float) -> list[str]:
    rounding = reading.format
    given, truth = apart(found.given, found.truth)
    at = f"At {found.element}" if found.element else "Here"
    seen = f"{at} the op gives {given}, and the reference in float64 gives {truth}"
    lines = {
        "non-finite": [f"{seen}."],
        "total": [f"{seen}.", "Either may be right by itself, but scaling the input keeps its ties."],
        "entries": [
            f"{seen}.",
            f"Rounding in {rounding.name} explains a difference of {number(found.bound, 2)} there.",
        ],
        "steady": [
            f"{seen}.",
            f"The average error is {percent(abs(found.amount))}. "
            f"In {rounding.name}, up to {percent(shared_error_limit(rounding, max_error))} counts as right.",
        ],
        "noisy": [
            f"It is {percent(reading.relative_error)} off on average: {number(found.amount, 2)} times as far "
            f"as a plain version that rounds every step to {rounding.name}.",
            f"{seen}.",
        ],
    }[found.kind]
    if reading.through:
        lines.append(
            "This is with a loss of that output alone. Beside the others, its part of the gradient is small."
        )
    return [*_extent(found.region, reading.place.name if reading.place else "output"), *lines]


def _indices(span: Span, length: int, noun: str, nouns: str) -> str:
    if span.step > 1:
        return f"one {noun} in {span.step}, from {span.first} to {span.last}"
    amount = span.last - span.first + 1
    if span.last == length - 1 and amount == 1:
        return f"the last {noun}"
    if amount == 1:
        return f"{noun} {span.first}"
    if span.last == length - 1:
        return (
            f"the last {amount:,} {nouns}" if 4 * amount <= length else f"every {noun} from {span.first} on"
        )
    return f"the first {amount:,} {nouns}" if not span.first else f"{nouns} {span.first} to {span.last}"


def _span_in_words(span: Span, shape: tuple[int, ...]) -> str:
    length, from_end = shape[span.axis], len(shape) - span.axis
    if len(shape) == 1:
        return _indices(span, length, "entry", "entries")
    if from_end <= 2:
        noun = ("column", "row")[from_end - 1]
        return _indices(span, length, noun, f"{noun}s")
    return f"{_indices(span, length, 'index', 'indices')} of dim {span.axis}"


def _subscript(span: Span | None, length: int) -> str:
    if span is None:
        return ":"
    if span.first == span.last:
        return str(span.first)
    stop = "" if span.last + span.step >= length else span.last + 1
    step = f":{span.step}" if span.step > 1 else ""
    return f"{span.first or ''}:{stop}{step}"


def _where(region: Region) -> str:
    """Returns words such as " in the last 6 columns", or none if the errors lie all over."""
    total = math.prod(region.shape)
    if region.spans:
        return f" in {' of '.join(_span_in_words(span, region.shape) for span in reversed(region.spans))}"
    return "" if 2 * region.wrong > total else f" in {region.wrong:,} of its {total:,} entries"


def _extent(region: Region, name: str) -> list[str]:
    """Returns a sentence with the wrong entries' subscripts, if there is more to say than "all"."""
    total, shape = math.prod(region.shape), list(region.shape)
    if region.wrong == total:
        return []
    if region.entries:
        return [f"Wrong, in a tensor of shape {shape}: {', '.join(str(list(e)) for e in region.entries)}."]
    by_axis = {span.axis: span for span in region.spans}
    subscripts = ", ".join(_subscript(by_axis.get(axis), length) for axis, length in enumerate(shape))
    inside = f", all in {name}[{subscripts}]" if by_axis else ""
    return [f"{region.wrong:,} of its {total:,} entries are off{inside}. Its shape is {shape}."]
