"""Why a trial fails although the gradient is right."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.checks.findings import backward_of, finding
from gradcheck_cli.checks.stock.data import Anatomy
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import apart, count, number, percent
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NOISE_MARGIN, noise_bound

_LOCATED_TO = 2**-11  # of the step: a kink that is closer than this is said to lie on the point


def cause_of(anatomy: Anatomy, arithmetic: Arithmetic, max_error: float) -> str | None:
    """Returns the precision cause of a failing entry, or None if its error is left unexplained."""
    rounding = "roundoff" if arithmetic.how == "declared" else "downcast"
    if anatomy.vanished:
        return "roundoff"
    gross = BEYOND_ROUNDING * anatomy.scale
    if anatomy.stray and abs(anatomy.numerical - anatomy.analytic) > gross > NOISE_MARGIN * anatomy.noise:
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
    least_jump = max(in_forward * anatomy.setting.eps / 2, noise_bound(2 * anatomy.sigma))
    if anatomy.jump and abs(anatomy.jump[1]) > least_jump:
        return "kink"
    if in_forward <= NOISE_MARGIN * anatomy.noise + backward_rounding:
        return rounding
    if anatomy.steep:
        return "truncation"
    return "approximation" if in_forward <= 2 * max_error * anatomy.scale else None


def narrowing(arithmetic: Arithmetic) -> str:
    """Returns a sentence on how arithmetic that is narrower than the op's dtype showed itself."""
    name = arithmetic.format.name
    if arithmetic.how == "tf32":
        return (
            "The results change when TF32 is turned off: matrix products or convolutions keep only 10 bits."
        )
    if arithmetic.how == "cast":
        at = f", at {arithmetic.where}" if arithmetic.where else ""
        return f"A tensor is cast to {name} inside the op{at}."
    like = "float16 or TF32" if name == "float16" else name
    return f"The output is as noisy as {like} arithmetic, though torch sees no cast."


def _both_sides(anatomy: Anatomy) -> str:
    analytic, numerical = apart(anatomy.analytic, anatomy.numerical)
    return (
        f"{backward_of(anatomy.point)} gives {analytic} and {anatomy.point.check}'s estimate is {numerical}"
    )


def _explain(cause: str, anatomy: Anatomy, arithmetic: Arithmetic) -> list[str]:
    """Returns a summary, and then the evidence."""
    dtype, eps = anatomy.point.dtype, number(anatomy.setting.eps)
    element = f"{anatomy.place} = {number(anatomy.value, 7)}"
    if cause == "kink" and (kink := anatomy.bend or anatomy.jump):
        if anatomy.bend:
            left, right = apart(*anatomy.bend[1:])
            kind, detail = "kink", f"The slope is {left} on its left and {right} on its right."
        else:
            kind, detail = "jump", f"The output jumps by {number(kink[1])}."
        on_it = abs(kink[0]) < anatomy.setting.eps * _LOCATED_TO
        where = f"on a {kind}" if on_it else f"{number(abs(kink[0]), 2)} from a {kind}, closer than eps={eps}"
        return [f"{element} lies {where}.", detail, f"There {_both_sides(anatomy)}."]
    at = f"At {element}, {_both_sides(anatomy)}."
    if cause == "truncation":
        if math.isnan(anatomy.numerical):
            return [f"A step of eps={eps} leaves the op's domain.", at]
        summary = f"The function curves too much within your test's step of eps={eps}."
        mean = f"{backward_of(anatomy.point)} gives {apart(anatomy.mean_slope, anatomy.analytic)[0]}"
        averaged = f"Averaged over the step, {mean}, so curvature explains the gap."
        return [summary, at] if anatomy.steep else [summary, at, averaged]
    if cause == "approximation":
        share = percent(abs(anatomy.numerical - anatomy.analytic) / anatomy.scale)
        return [f"The backward is {share} off, which you allow, but the test's tolerances do not.", at]
    if anatomy.vanished:
        return [f"A step of eps={eps} is lost when it is added to a {dtype} input.", at]
    noise = (
        f"Rounding moves the output by about {number(anatomy.sigma, 2)}, "
        f"and so that estimate by up to {number(anatomy.noise, 2)}."
    )
    if cause == "downcast":
        summary = (
            f"The op takes {dtype} but computes in {arithmetic.format.name}, too coarsely for eps={eps}."
        )
        return [summary, narrowing(replace(arithmetic, where=None)), at, noise]
    return [f"In {dtype}, rounding swamps a step of eps={eps}.", at, noise]


def _finding_for(cause: str | None, anatomy: Anatomy, arithmetic: Arithmetic, trials: int) -> Finding:
    point, place = anatomy.point, anatomy.place
    if cause is None:
        summary = "A trial fails for no reason that the probes can find."
        evidence = [
            f"At {place}, {_both_sides(anatomy)}.",
            "Neither rounding, curvature nor a kink accounts for that.",
        ]
        return finding("inconclusive", None, summary, evidence, point, place, subject="failing trial")
    summary, *evidence = _explain(cause, anatomy, arithmetic)
    evidence.append(f"The same cause explains the largest mismatch in {count(trials, 'failing trial')}.")
    # No input is at fault for round-off, but the one on a kink is the one to move.
    at_fault = place if cause == "kink" else None
    location = arithmetic.where if cause == "downcast" else None
    return finding("precision", cause, summary, evidence, point, at_fault, location=location)


def diagnose_anatomies(
    anatomies: Sequence[Anatomy], arithmetic: Arithmetic, max_error: float
) -> Iterator[tuple[Finding, Anatomy]]:
    """Yields one finding for each cause, the commonest first, each with the entry that it shows."""
    causes = [cause_of(anatomy, arithmetic, max_error) for anatomy in anatomies]
    for cause, trials in Counter(causes).most_common():
        shown = anatomies[causes.index(cause)]
        yield _finding_for(cause, shown, arithmetic, trials), shown
