"""No seed has proven the gradient wrong. Were the measurements precise enough to call it right?"""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.derivative.data import Derivative, InputResult
from gradcheck_cli.checks.facts import Confirmed
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Place, Point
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


def confirm(derivatives: Sequence[Derivative], point: Point, max_error: float, rounding: Format) -> Outcome:
    """Returns `Confirmed`, with the smallest error that would have shown in every input's gradient.

    An input gets an inconclusive finding instead if some seed left a disagreement unexplained, or if its
    finite differences are so noisy that they could hide a gross error.
    """
    results = [result for derivative in derivatives for result in derivative.inputs]
    findings = [
        _in_doubt(point, r.place, each.seed) for each in derivatives for r in each.inputs if r.in_doubt
    ]
    largest_entry = max((result.largest_entry for result in results if not result.is_zero), default=0.0)
    gross_error = max(GROSS_ERROR, LIMIT_MARGIN * max_error) / max(1 - max_error, NEGLIGIBLE)
    notes, resolutions = [], []
    for name, place in {result.place.name: result.place for result in results}.items():
        seeds = [result for result in results if result.place.name == name]
        if nonzero := [result for result in seeds if not result.is_zero]:
            resolution = _resolution(nonzero, allowed_error(rounding, max_error))
            if (hidden := max(resolution, _uncertainty(nonzero))) > gross_error:
                findings.append(
                    _too_noisy(point, place, f"an error of {percent(hidden)}" if hidden < 1 else "any error")
                )
            else:
                resolutions.append(resolution)
        elif (hidden := _uncertainty(seeds)) > (GROSS_ERROR * largest_entry or _ZERO):
            slope = f"a slope of {number(hidden, 2)}, and the backward gives zero"
            findings.append(_too_noisy(point, place, slope))
        elif point.order == 1:
            notes.append(
                f"The gradient of {name} is rightly zero everywhere here, so its check proves little."
            )
    if results and not largest_entry and point.order == 2:
        notes.append("The second derivative is zero everywhere on these inputs, so its check proves little.")
    return Outcome(
        findings,
        notes + _note_on_projections(results, max_error) if resolutions else notes,
        facts=[] if findings else [Confirmed({each.seed for each in derivatives if each.inputs})],
        resolution=max(resolutions, default=None),
        obligations=_what_was_checked(derivatives, findings),
    )


def _uncertainty(seeds: Sequence[InputResult]) -> float:
    """Returns the error that one input's error bars could hide on a typical seed."""
    return statistics.median_low(result.uncertainty for result in seeds)


def _resolution(seeds: Sequence[InputResult], allowed: float) -> float:
    """Returns the smallest relative error in one input's gradient that would have been proven.

    A proof on any one seed is enough, so the best seed counts. If none measured it, this guesses high.
    """
    measured = [result.resolution for result in seeds if result.resolution]
    return min(measured, default=NOISE_MARGIN * (_uncertainty(seeds) + allowed))


def _note_on_projections(results: Sequence[InputResult], max_error: float) -> list[str]:
    """Returns a note on how wrong a single entry could be unseen, if only projections were checked."""
    hidden = [result.single_entry for result in results if result.single_entry is not None]
    if not hidden:
        return []
    seen = "an error in a single entry could have gone unseen"
    if (error := max(*hidden, max_error)) < 1:
        seen = f"an error of {percent(error)} in one typical entry would have shown"
    return [f"The Jacobian is too large to check whole, so random projections of it were checked: {seen}."]


def _in_doubt(point: Point, place: Place, seed: int) -> Finding:
    """Returns the finding for a gradient that disagrees with finite differences, though not provably."""
    evidence = f"On seed {seed}, finite differences disagree with it, but prove no error."
    return _inconclusive(point, place, "is in doubt", evidence, {"subject": f"doubt about {place.name}"})


def _too_noisy(point: Point, place: Place, hidden: str) -> Finding:
    """Returns the finding for a gradient whose error bars are too wide. `hidden` is what they could hide."""
    evidence = f"In {point.dtype}, finite differences are so noisy here that they would hide {hidden}."
    conditions: Conditions = {"subject": f"noise in {place.name}", "too_noisy": True}
    return _inconclusive(point, place, "cannot be confirmed", evidence, conditions)


def _inconclusive(point: Point, place: Place, claim: str, evidence: str, conditions: Conditions) -> Finding:
    """Returns an inconclusive finding that says "The gradient of x `claim`"."""
    if point.dtype == widest_dtype(point.dtype):  # the usual advice, to check in float64, cannot help
        conditions["remedy"] = "Use random inputs with values near 1, and keep every step in float64."
    summary = f"The gradient of {place.name} {claim}."
    return finding("inconclusive", None, summary, [evidence], point, place, conditions=conditions)


def _what_was_checked(derivatives: Sequence[Derivative], findings: Sequence[Finding]) -> list[Obligation]:
    """Lists each input's gradient as checked or as empty, for the report. One with a finding is left out."""
    is_empty = Status.NOT_APPLICABLE, "it is empty, or no output has a number to differentiate"
    statuses = {name: is_empty for each in derivatives for name in each.empty}
    statuses |= {result.place.name: (Status.CHECKED, "") for each in derivatives for result in each.inputs}
    unsettled = {found.input for found in findings}
    return [
        Obligation(f"the gradient of {name}", *statuses[name]) for name in statuses if name not in unsettled
    ]
