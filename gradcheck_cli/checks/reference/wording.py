"""Puts one disagreement into words: a claim, and the evidence for it."""

from __future__ import annotations

import math

from gradcheck_cli.checks.reference.data import (
    Disagreement,
    ResultReading,
    shared_error_limit,
)
from gradcheck_cli.checks.reference.places import extent, where
from gradcheck_cli.results.phrases import apart, number, percent


def pattern_of(found: Disagreement) -> str:
    if found.factor is None:
        return found.kind
    return "zero" if not found.factor else "sign" if round(found.factor, 2) == -1 else "factor"


def _short(factor: float) -> str:
    """Returns the factor with one digit of its distance from 1, and at least three in all."""
    return number(factor, max(3, 1 - math.floor(math.log10(1.05 * abs(factor - 1) or 1))))


def title_of(reading: ResultReading) -> str:
    return f"{reading.name} through {reading.through.name}" if reading.through else reading.name


def claim(reading: ResultReading, found: Disagreement) -> str:
    subject, place = f"The {title_of(reading)}", where(found.region)
    digits, way = _short(found.factor or 1.0), "large" if found.amount > 0 else "small"
    return {
        "non-finite": f"{subject} is not finite{place}, where the reference's is.",
        "zero": f"{subject} is zero{place}, where the reference's is not.",
        "sign": f"{subject} has the wrong sign{place}.",
        "factor": f"{subject} is {digits} times the reference's{place}.",
        "steady": f"{subject} is too {way} by {percent(abs(found.amount))} on average{place}.",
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
        "entries": [f"{seen}. {rounding.name} rounding explains {number(found.bound, 2)} there."],
        "steady": [
            f"The entries share an error of {percent(abs(found.amount))}. Rounding errors average out: in "
            f"{rounding.name}, no more than {percent(shared_error_limit(rounding, max_error))} can stay.",
            f"{seen}.",
        ],
        "noisy": [
            f"Its typical entry is {number(found.amount, 2)} times as far off as in a plain version that "
            f"rounds every step to {rounding.name}, and {percent(reading.relative_error)} of its size.",
            f"{seen}.",
        ],
    }[found.kind]
    if reading.through:
        lines.append(
            "Only that output got a cotangent. Beside the others', its part of the gradient is small."
        )
    return [*extent(found.region, reading.place.name if reading.place else "output"), *lines]
