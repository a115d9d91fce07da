"""Which differences between equivalent calls break autograd's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradcheck_cli.checks.base import Premise
from gradcheck_cli.checks.contract.data import Accumulated, Rule, RuleTrial, large_factor
from gradcheck_cli.checks.failures import headline, is_broken_backward, is_refusal
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Size, Status
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.formats import Format, coarsest
from gradcheck_cli.rounding.tolerances import breach_limit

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
    "thread": "The backward fails when it runs in the forward's thread.",
    "zero": "The backward fails when grad_output is zero.",
    "sign": "The backward fails when grad_output is negated.",
    "scale": "The backward fails when grad_output is large.",
    "sum": "The backward fails when part of grad_output is zero.",
    "cotangent-layout": "The backward fails when grad_output is not contiguous.",
    "input-layout": "The backward fails when {name} is not contiguous, although the forward takes it.",
    "drawn-layout": "The backward fails when {name} is contiguous, although the forward takes it.",
    "frozen": "The backward fails when an input does not require grad.",
    "undefined": "The backward fails when grad_output is None, as it is for an output that nothing uses.",
}
_CALLS: dict[Rule, str] = {
    "thread": "a backward in the forward's thread",
    "zero": "a zero grad_output",
    "sign": "a negated grad_output",
    "scale": "a large grad_output",
    "sum": "a partly zero grad_output",
    "cotangent-layout": "a grad_output that is not contiguous",
    "input-layout": "an input that is not contiguous",
    "drawn-layout": "a contiguous input",
    "frozen": "an input that does not require grad",
    "undefined": "a grad_output of None",
}
_GIVE_ZERO = ("zero", "undefined")
_OF_AN_INPUTS_LAYOUT = ("input-layout", "drawn-layout")
# These spoil the one-hot Jacobian, so that its errors would only be their echo.
_SPOILS_JACOBIAN = ("zero", "sign", "scale", "drawn-layout", "thread")
_WRITES_INTO_STRIDE_ZERO = "more than one element of the written-to tensor"


def _is_breach(comparison: RuleTrial, narrowest: Format, max_error: float) -> bool:
    spread = comparison.spread
    if spread is None:
        return False
    if comparison.rule in _GIVE_ZERO:
        return spread.size > spread.noise
    return spread.beyond_noise > breach_limit(coarsest(spread.format, narrowest), max_error)


def _raises_by_mistake(comparison: RuleTrial, point: Point) -> bool:
    failure = comparison.failure
    if failure is None or failure.stage != "backward":
        return False
    if point.wrappers.shielded and _WRITES_INTO_STRIDE_ZERO in failure.message:
        return False  # that is the work in place, which has its own finding and rule
    if comparison.rule in ("frozen", "undefined"):  # plain calls at any order, and of a sparse op too
        return not is_refusal(failure)
    return is_broken_backward(failure, point)


def breaches(
    comparisons: Sequence[RuleTrial], point: Point, narrowest: Format, max_error: float
) -> list[RuleTrial]:
    found = [c for c in comparisons if _is_breach(c, narrowest, max_error)]
    raised = [c for c in comparisons if _raises_by_mistake(c, point)]
    return sorted(found + raised, key=lambda comparison: list(_CLAIMS).index(comparison.rule))


def _is_nan_for_zero(comparison: RuleTrial) -> bool:
    return comparison.rule == "zero" and comparison.spread is not None and math.isinf(comparison.spread.size)


def disproved_by(found: Sequence[RuleTrial]) -> set[Premise]:
    wrong_numbers = (c for c in found if c.spread and not _is_nan_for_zero(c))
    return {Premise.HAS_JACOBIAN for comparison in wrong_numbers if comparison.rule in _SPOILS_JACOBIAN}


def _evidence(comparison: RuleTrial) -> str:
    spread = comparison.spread
    if spread is None:
        assert comparison.failure is not None
        return f"{comparison.circumstance} The backward raised {headline(comparison.failure)}"
    what = "output" if spread.stage == "forward" else "gradient"
    if math.isinf(spread.size):
        return f"{comparison.circumstance} The {what} was no longer finite."
    if comparison.rule in _GIVE_ZERO:
        return f"{comparison.circumstance} The gradient was still as large as {number(spread.size, 2)}."
    return f"{comparison.circumstance} The {what} was off by {percent(spread.relative)} of its size."


def _place(comparison: RuleTrial) -> Place | None:
    return comparison.spread.place if comparison.spread else comparison.relaid


def _summary(comparison: RuleTrial) -> str:
    place = _place(comparison)
    name = place.name if place else "the output"
    if comparison.spread is None:
        return _RAISES[comparison.rule].format(name=name)
    if _is_nan_for_zero(comparison):
        return f"The gradient of {name} is not finite when grad_output is zero, as under a masked loss."
    return _CLAIMS[comparison.rule].format(name=name, stage=comparison.spread.stage)


def diagnose_breaches(
    point: Point, found: Sequence[RuleTrial], narrowest: Format, max_error: float
) -> Finding:
    """Returns one finding, which words the first breach. Its conditions list them all, for a baseline."""
    first = found[0]
    rounding = coarsest(narrowest, first.spread.format) if first.spread else narrowest
    conditions: Conditions = {
        "rule": first.rule,
        "rules": sorted({comparison.rule for comparison in found}),
        "relaid": sorted({comparison.relaid.name for comparison in found if comparison.relaid}),
        "limit": breach_limit(rounding, max_error),
        "factor": large_factor(rounding),
    }
    error = first.spread.relative if first.spread else math.inf
    return finding(
        "wrong-gradient",
        "contract",
        _summary(first),
        [_evidence(comparison) for comparison in found if comparison.rule == first.rule][:3],
        point,
        _place(first),
        location=first.failure.location if first.failure else None,
        conditions=conditions,
        rule="contiguous-input" if first.rule in _OF_AN_INPUTS_LAYOUT else None,
        size=Size(error) if math.isfinite(error) else None,
    )


def calls_not_compared(comparisons: Sequence[RuleTrial], point: Point) -> tuple[list[Obligation], list[str]]:
    """Returns an obligation for each kind of call that raised and is no breach, and notes on refusals."""
    failures = {
        c.rule: c.failure for c in reversed(comparisons) if not _raises_by_mistake(c, point) and c.failure
    }
    obligations, notes = [], []
    for rule, failure in failures.items():
        if failure.is_ours:
            why = f"gradcheck-doctor itself failed: {headline(failure)}"
            obligations.append(Obligation(_CALLS[rule], Status.OUR_BUG, why))
        else:
            who = "backward" if failure.stage == "backward" else "op"
            obligations.append(Obligation(_CALLS[rule], Status.REFUSED, "the op refuses it"))
            notes.append(f"The {who} refuses {_CALLS[rule]}: {headline(failure)}")
    return obligations, notes


def diagnose_accumulation(point: Point, found: Accumulated) -> Finding:
    return finding(
        "wrong-gradient",
        "contract",
        f"The backward does not add to what {found.place.name}.grad already holds.",
        [f"After two equal passes it is {percent(found.error)} off twice its value after one."],
        point,
        found.place,
        size=Size(found.error),
        conditions={"replaces_grad": True},
    )
