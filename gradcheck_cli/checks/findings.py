"""Makes findings and advice, with what the catalog says of their cause."""

from __future__ import annotations

from typing import Any

from gradcheck_cli.checks.intent import may_be_intended
from gradcheck_cli.isolation.messages import Place, Point, Wrappers
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import ORDERS, Finding, Fix, Verdict, label


def _calling(point: Point) -> Conditions:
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
    conditions: Conditions | None = None,
    **more: Any,
) -> Finding:
    """Returns a finding on these inputs. `place` is the input at fault, and `more` are further fields.

    An error or a doubt needs a `subject`, by which a baseline knows it whatever its words.
    """
    conditions = _calling(point) | (conditions or {})
    if subject:
        conditions["subject"] = subject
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


def advice_for(finding: Finding, remedy: str | None = None) -> Fix:
    """Returns advice on a defect or an unsettled result. `remedy` replaces the catalog's general one."""
    remedy = remedy or entry_for(finding.verdict, finding.cause).remedy
    if not finding.defect:
        return Fix(remedy)
    order = "the derivative of the backward" if finding.check == "gradgradcheck" else "the backward"
    where = ""
    if finding.input and finding.cause in ("value", "non-finite"):
        at = f", at {finding.location}" if finding.location else ""
        where = f"Look at what {order} does with {finding.input}{at}. "
    elif finding.location:
        where = f"Look at {finding.location}. "
    if may_be_intended(finding):
        return Fix(f"{where}{remedy}")  # the session adds how to declare it
    return Fix(f"{where}{remedy} No tolerance will help: this is a bug in the op.")


def another_reason(harmless: Finding) -> str:
    """Returns a sentence or two on a test that would still fail with the op's defect mended."""
    remedy = entry_for(harmless.verdict, harmless.cause).remedy
    return f"Your test also fails for a reason of its own ({label(harmless)}). {harmless.summary} {remedy}"
