"""Why a trial fails although the gradient is right."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.checks.findings import backward_of, finding
from gradcheck_cli.checks.stock.data import Anatomy, Dissected
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import apart, count, number, percent
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NOISE_MARGIN, noise_bound

_LOCATED_TO = 2**-11  # of the step: a kink that is closer than this is said to lie on the point


def cause_of(anatomy: Anatomy, arithmetic: Arithmetic, max_error: float) -> str | None:
    """Returns the precision cause of a failing entry, or None if its error is left unexplained."""
    rounding = "roundoff" if arithmetic.how == "declared" else "downcast"
    if anatomy.vanished:
        return "roundoff"
    if (
        anatomy.stray
        and abs(anatomy.numerical - anatomy.analytic)
        > BEYOND_ROUNDING * anatomy.scale
        > NOISE_MARGIN * anatomy.noise
    ):
        return None
    if not math.isfinite(anatomy.numerical):
        return "truncation"  # the step left the domain
    in_forward = abs(anatomy.numerical - anatomy.mean_slope)
    in_slope = abs(anatomy.mean_slope - anatomy.analytic)
    backward_rounding = arithmetic.format.allowance * anatomy.scale
    if in_slope >= in_forward:
        if anatomy.bend and abs(anatomy.bend[2] - anatomy.bend[1]) > max(in_slope / 2, backward_rounding):
            return "kink"
        return "truncation" if in_slope > 2 * arithmetic.format.eps * abs(anatomy.analytic) else rounding
    if in_forward <= anatomy.noise:
        return rounding
    if anatomy.jump and abs(anatomy.jump[1]) > max(
        in_forward * anatomy.setting.eps / 2, noise_bound(2 * anatomy.sigma)
    ):
        return "kink"
    if in_forward <= NOISE_MARGIN * anatomy.noise + backward_rounding:
        return rounding
    if anatomy.steep:
        return "truncation"
    return "approximation" if in_forward <= 2 * max_error * anatomy.scale else None


def narrowing(arithmetic: Arithmetic) -> str:
    name = arithmetic.format.name
    if arithmetic.how == "tf32":
        return (
            "The results change when TF32 is turned off: matrix products or convolutions keep only 10 bits."
        )
    if arithmetic.how == "cast":
        return f"A tensor is cast to {name} inside the op" + (
            f", at {arithmetic.where}." if arithmetic.where else "."
        )
    like = "float16 or TF32" if name == "float16" else name
    return f"The output is as noisy as {like} arithmetic, though torch sees no cast."


def _both_sides(anatomy: Anatomy, point: Point) -> str:
    analytic, numerical = apart(anatomy.analytic, anatomy.numerical)
    return f"{backward_of(point)} gives {analytic} and {point.check}'s estimate is {numerical}"


def _explain(cause: str, anatomy: Anatomy, arithmetic: Arithmetic, point: Point) -> tuple[str, list[str]]:
    dtype, seen = point.dtype, _both_sides(anatomy, point)
    eps = number(anatomy.setting.eps)
    element = f"{anatomy.place} = {number(anatomy.value, 7)}"
    if cause == "kink" and (kink := anatomy.bend or anatomy.jump):
        kind = "kink" if anatomy.bend else "jump"
        on_it = abs(kink[0]) < anatomy.setting.eps * _LOCATED_TO
        where = f"on a {kind}" if on_it else f"{number(abs(kink[0]), 2)} from a {kind}, closer than eps={eps}"
        detail = (
            "The slope is {} on its left and {} on its right".format(*apart(*anatomy.bend[1:]))
            if anatomy.bend
            else f"The output jumps by {number(kink[1])}"
        )
        return f"{element} lies {where}.", [f"{detail}.", f"There {seen}."]
    at = f"At {element}, {seen}."
    if cause == "truncation":
        if math.isnan(anatomy.numerical):
            return f"A step of eps={eps} leaves the op's domain.", [at]
        mean = (
            []
            if anatomy.steep
            else [
                f"Averaged over the step, {backward_of(point)} gives "
                f"{apart(anatomy.mean_slope, anatomy.analytic)[0]}, so curvature explains the gap."
            ]
        )
        return f"The function curves too much within your test's step of eps={eps}.", [at, *mean]
    if cause == "approximation":
        share = percent(abs(anatomy.numerical - anatomy.analytic) / anatomy.scale)
        return f"The backward is {share} off, which you allow, but the test's tolerances do not.", [at]
    if anatomy.vanished:
        return f"A step of eps={eps} is lost when it is added to a {dtype} input.", [at]
    noise = (
        f"Rounding moves the output by about {number(anatomy.sigma, 2)}, "
        f"and so that estimate by up to {number(anatomy.noise, 2)}."
    )
    if cause == "downcast":
        return (
            f"The op takes {dtype} but computes in {arithmetic.format.name}, too coarsely for eps={eps}.",
            [narrowing(replace(arithmetic, where=None)), at, noise],
        )
    return f"In {dtype}, rounding swamps a step of eps={eps}.", [at, noise]


def _finding_for(
    cause: str | None, point: Point, anatomy: Anatomy, arithmetic: Arithmetic, trials: int
) -> Finding:
    if cause is None:
        evidence = [
            f"At {anatomy.place}, {_both_sides(anatomy, point)}.",
            "Neither rounding, curvature nor a kink accounts for that.",
        ]
        summary = "A trial fails for no reason that the probes can find."
        return finding("inconclusive", None, summary, evidence, point, anatomy.place, subject="failing trial")
    summary, evidence = _explain(cause, anatomy, arithmetic, point)
    evidence.append(f"The same cause explains the largest mismatch in {count(trials, 'failing trial')}.")
    # No input is at fault for round-off, but the one on a kink is the one to move.
    place = anatomy.place if cause == "kink" else None
    location = arithmetic.where if cause == "downcast" else None
    return finding("precision", cause, summary, evidence, point, place, location=location)


def diagnose_anatomies(
    dissected: Sequence[Dissected], arithmetic: Arithmetic, max_error: float
) -> list[tuple[Finding, Dissected]]:
    """Returns one finding for each cause, the commonest first, each with the entry that it shows."""
    causes = [cause_of(each.anatomy, arithmetic, max_error) for each in dissected]
    counted = [
        (cause, trials, dissected[causes.index(cause)]) for cause, trials in Counter(causes).most_common()
    ]
    return [(_finding_for(cause, d.point, d.anatomy, arithmetic, trials), d) for cause, trials, d in counted]
