"""Makes findings and advice, with what the catalog says of their cause."""

from __future__ import annotations

from typing import Any

from gradcheck_cli.isolation.messages import Place, Point, Wrappers
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import ORDERS, Finding, Fix, Verdict, label

# For the patterns of error that both finite differences and a reference can show.
PATTERN_REMEDIES = {
    "sign": "Look for a lost minus sign, or for a subtraction in the wrong order.",
    "factor": "Look for a wrong constant: a scale, a count or a mean's divisor.",
    "tie": "Divide the gradient by the number of tied elements, or give all of it to one of them.",
}
# These rules are given to a finding after it is made, and then say more than its pattern.
_RULE_REMEDIES = {
    "surrogate": "Make the backward the forward's derivative, unless this is a straight-through estimator "
    "or a gradient reversal.",
    "stop-gradient": "Part of the graph is cut off. Look for detach(), .data, .item(), no_grad or "
    "mark_non_differentiable.",
}


def _calling(point: Point) -> Conditions:
    """Returns how the op was called, which a stand-alone script must imitate."""
    wrappers = point.wrappers
    conditions: Conditions = {"pinned": wrappers.pinned, "shielded": wrappers.shielded}
    if wrappers.through_grad:
        conditions["through_grad"] = True
    if wrappers.conventions:
        conditions["conventions"] = list(wrappers.conventions)
    if point.sparse:
        conditions |= {"sparse": True, "masked": point.masked}
    return conditions


def finding(
    verdict: Verdict,
    cause: str | None,
    summary: str,
    evidence: list[str],
    point: Point,
    place: Place | None = None,
    *,
    subject: str | None = None,
    remedy: str | None = None,
    conditions: Conditions | None = None,
    **more: Any,
) -> Finding:
    """Returns a finding on these inputs. `place` is the input at fault, and `more` are further fields.

    An error or a doubt needs a `subject`, by which a baseline knows it whatever its words. `remedy` says
    what to do, where more is known than the catalog's advice for the cause.
    """
    conditions = _calling(point) | (conditions or {})
    if subject:
        conditions["subject"] = subject
    if remedy:
        conditions["remedy"] = remedy
    return Finding(
        verdict,
        cause,
        entry_for(verdict, cause).defect,
        summary,
        evidence,
        input=place.name if place else None,
        input_index=place.argument if place else None,
        element=place.element if place else None,
        params=point.params,
        check=point.check,
        dtype=point.dtype,
        seed=point.seed,
        conditions=conditions,
        **more,
    )


def point_of(finding: Finding) -> Point:
    """Returns the inputs on which a check's finding showed."""
    assert finding.check and finding.dtype and finding.seed is not None
    by_reference = finding.check == "reference"
    return Point(
        ORDERS[finding.check],
        finding.dtype,
        finding.seed,
        finding.params,
        by_reference=by_reference,
        sparsity="sparse" if finding.conditions.get("sparse") else "dense",
        wrappers=Wrappers(shielded=bool(finding.conditions.get("shielded"))),
    )


def advice_for(finding: Finding) -> Fix:
    """Returns the most exact advice that is known for the finding. It names no place: reports show that."""
    remedy = _RULE_REMEDIES.get(finding.rule or "") or finding.conditions.get("remedy")
    return Fix(remedy or entry_for(finding.verdict, finding.cause).remedy)


def another_reason(harmless: Finding) -> str:
    """Returns a sentence or two on a test that would still fail with the op's defect fixed."""
    lead = f"Your test would still fail without that defect ({label(harmless)})."
    return f"{lead} {harmless.summary} {advice_for(harmless).advice}"


def backward_of(point: Point) -> str:
    """Returns what evidence calls the pass under test."""
    return "the double backward" if point.order == 2 else "backward"
