"""Turns a disagreement into a finding: a claim with the wrong entries' place, the evidence and a remedy."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from gradcheck_cli.checks.findings import PATTERN_REMEDIES, finding
from gradcheck_cli.checks.reference.probes.bias import noise_ratio
from gradcheck_cli.checks.reference.probes.reading import Disagreement, ResultErrors
from gradcheck_cli.checks.reference.probes.region import Region
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import apart, number, percent, times_off

# The claim and the remedy for each pattern of error.
_PATTERNS = {
    "non-finite": (
        "is not finite{where}, where the reference's is",
        "Look for an exp without the maximum subtracted, 0 * inf, a division by an empty count, "
        "or a square or a sum that overflows the dtype.",
    ),
    "zero": (
        "is zero{where}, where the reference's is not",
        "Those entries are never written, or a mask or a None drops their term.",
    ),
    "sign": ("has the wrong sign{where}", PATTERN_REMEDIES["sign"]),
    "factor": ("{times_off}{where}{against}", PATTERN_REMEDIES["factor"]),
    "steady": (
        "is on average {bias}{where}{against}",
        "Look for a missing small term, a wrong count, or a sum in 16 bits that stops growing.",
    ),
    "noisy": (
        "is off all over, by more than rounding explains",
        "Look for a long sum in 16 bits, and accumulate it in float32. Or a small term is missing.",
    ),
    "total": (
        "is wrong at a tie: the tied elements' shares do not add up to the whole",
        PATTERN_REMEDIES["tie"],
    ),
    "entries": (
        "differs from the reference's{where}",
        "Look at the code for those entries: a last block's mask, a bound, a stride or a branch. "
        "If they lie all over, check the formula, and keep its sums in float32.",
    ),
}


def _pattern_of(found: Disagreement) -> str:
    if found.factor is None:
        return found.kind
    return "zero" if not found.factor else "sign" if round(found.factor, 2) == -1 else "factor"


def _rounded(factor: float) -> float:
    """Returns the factor with one digit of its distance from 1, and at least three in all."""
    return float(number(factor, max(3, 1 - math.floor(math.log10(1.05 * abs(factor - 1) or 1)))))


def _evidence(reading: ResultErrors, found: Disagreement, seen: str, bound: float) -> list[str]:
    """Returns `seen`, a sentence on the worst entry, with what makes that kind of error a defect."""
    rounding = reading.format.name
    if found.kind == "entries":
        return [seen, f"Rounding in {rounding} explains a difference of {number(bound, 2)} there."]
    if found.kind == "steady":
        allowed = f"In {rounding}, up to {percent(reading.limit)} counts as right."
        return [seen, f"The average error is {percent(abs(found.bias))}. {allowed}"]
    if found.kind == "noisy":
        off, ratio = percent(reading.smooth_error), number(noise_ratio(reading.errors, reading.bar), 2)
        plain = f"a plain version that rounds every step to {rounding}"
        return [f"It is {off} off on average: {ratio} times as far as {plain}.", seen]
    if found.kind == "total":
        return [seen, "Either may be right by itself, but scaling the input keeps its ties."]
    return [seen]


def finding_on(
    reading: ResultErrors, found: Disagreement, name: str, place: Place | None, point: Point
) -> Finding:
    """Returns the finding on the result of that name. `place` is the input, if it is a gradient."""
    bar, pattern = reading.bar, _pattern_of(found)
    worst = int(torch.where(found.wrong, (reading.errors / bar.bound).nan_to_num(0.0), -1.0).argmax())
    element = [int(index) for index in np.unravel_index(worst, found.wrong.shape)][: len(reading.shape)]
    given, truth, bound = (float(each.flatten()[worst]) for each in (reading.given, bar.truth, bar.bound))
    ours, theirs = apart(given, truth)
    at = f"At {element}" if element else "Here"
    seen = f"{at} the op gives {ours}, and the reference in float64 gives {theirs}."
    # The two parts of a complex number count as one entry.
    wrong, relative = (
        each.reshape(*reading.shape, -1).amax(-1)
        for each in (found.wrong, reading.errors / torch.maximum(bar.size, bar.bound))
    )
    region, (claim, remedy) = Region(wrong, place.name if place else "output"), _PATTERNS[pattern]
    claim = claim.format(
        where=region.where(),
        times_off=times_off(_rounded(found.factor or 1.0)),
        bias=f"{percent(abs(found.bias))} too {'large' if found.bias > 0 else 'small'}",
        # A gradient has one right value. An output has only the reference's word for it.
        against="" if place else ", compared with the reference's",
    )
    error = None if pattern == "non-finite" else abs(found.bias) or largest(relative[wrong])
    return finding(
        "wrong-gradient" if place else "wrong-output",
        "non-finite" if pattern == "non-finite" else "value",
        f"The {name} {claim}.",
        [*region.extent(), *_evidence(reading, found, seen, bound)],
        point,
        place and replace(place, element=element),
        remedy=remedy,
        input_map=region.error_map(relative),
        conditions={
            "result": name,
            "disagreement": pattern,
            "entry": element,
            "bound": bound,
            "beyond_bound": abs(given - truth) > bound,
            "relative_error": reading.smooth_error,
            "witness": "reference",
        },
        size=Size(error, region.count / wrong.numel()),
    )
