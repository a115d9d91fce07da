"""Which differences between equivalent calls break autograd's rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gradcheck_cli.checks.base import Premise
from gradcheck_cli.checks.contract.data import Comparison, Rule, large_factor
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.formats import Format, coarsest
from gradcheck_cli.messages import Point
from gradcheck_cli.model import Finding
from gradcheck_cli.phrases import number, percent
from gradcheck_cli.tolerances import breach_limit

_CLAIMS: dict[Rule, str] = {
    "thread": "The result for {name} depends on the thread that runs the backward. Keep its state on ctx.",
    "zero": "The gradient of {name} is not multiplied by grad_output.",
    "sign": "The gradient of {name} does not follow the sign of grad_output.",
    "scale": "The gradient of {name} does not scale with grad_output.",
    "sum": "The gradient of {name} is not the sum of what each element of grad_output contributes.",
    "cotangent-layout": "The backward assumes that grad_output is contiguous.",
    "input-layout": "The {stage} assumes that {name} is contiguous.",
    "drawn-layout": "The {stage} assumes that {name} is contiguous, and it is not.",
    "frozen": "The result for {name} changes with which inputs require grad.",
    "undefined": "The gradient of {name} is not zero when grad_output is None.",
}
_RAISES: dict[Rule, str] = {
    "frozen": "The backward fails when an input does not require grad.",
    "undefined": "The backward fails when grad_output is None, as it is for an output that nothing uses.",
}
_GIVE_ZERO = ("zero", "undefined")
# These spoil the one-hot Jacobian, so that its errors would only be their echo.
_SPOILS_JACOBIAN = ("zero", "sign", "scale", "drawn-layout", "thread")


def _is_breach(comparison: Comparison, narrowest: Format, max_error: float) -> bool:
    spread = comparison.spread
    if spread is None:
        return False
    if comparison.rule in _GIVE_ZERO:
        return spread.size > spread.noise
    return spread.beyond_noise > breach_limit(coarsest(spread.format, narrowest), max_error)


def breaches(comparisons: Sequence[Comparison], narrowest: Format, max_error: float) -> list[Comparison]:
    raised = [c for c in comparisons if c.rule in _RAISES and c.refusal and c.refusal.stage == "backward"]
    found = [c for c in comparisons if _is_breach(c, narrowest, max_error)]
    return sorted(found + raised, key=lambda comparison: list(_CLAIMS).index(comparison.rule))


def disproved_by(found: Sequence[Comparison]) -> set[Premise]:
    return {Premise.HAS_JACOBIAN for comparison in found if comparison.rule in _SPOILS_JACOBIAN}


def _evidence(comparison: Comparison) -> str:
    spread = comparison.spread
    if spread is None:
        assert comparison.refusal is not None
        return f"{comparison.circumstance} The backward raised {headline(comparison.refusal)}"
    what = "output" if spread.stage == "forward" else "gradient"
    if comparison.rule in _GIVE_ZERO:
        return f"{comparison.circumstance} The gradient was still as large as {number(spread.size, 2)}."
    how = (
        f"was off by {percent(spread.relative)} of its size"
        if spread.size < float("inf")
        else "was no longer finite"
    )
    return f"{comparison.circumstance} The {what} {how}."


def diagnose_breaches(
    point: Point, found: Sequence[Comparison], narrowest: Format, max_error: float
) -> Finding:
    first = found[0]
    rounding = coarsest(narrowest, first.spread.format) if first.spread else narrowest
    limits = {"limit": breach_limit(rounding, max_error), "factor": large_factor(rounding)}
    rules = {"rule": first.rule, "rules": sorted({comparison.rule for comparison in found})}
    breach = partial(finding, "wrong-gradient", "contract", conditions={**rules, **limits})
    if first.spread is None:
        location = first.refusal.location if first.refusal else None
        summary = _RAISES[first.rule]
        return breach(summary, [_evidence(first)], point, location=location)
    place = first.spread.place
    summary = _CLAIMS[first.rule].format(name=place.name if place else "the output", stage=first.spread.stage)
    related = [c for c in found if c.rule == first.rule]
    return breach(summary, [_evidence(c) for c in related[:3]], point, place)


def refusal_notes(comparisons: Sequence[Comparison]) -> list[str]:
    """Returns a note for each layout that the op refuses. Unlike a wrong number, an error is no defect."""
    what = {
        "cotangent-layout": "The backward refuses a grad_output",
        "input-layout": "The op refuses an input",
    }
    refused = {c.rule: c.refusal for c in reversed(comparisons) if c.refusal and c.rule in what}
    return [f"{what[rule]} that is not contiguous: {headline(failure)}" for rule, failure in refused.items()]
