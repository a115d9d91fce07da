"""Which differences between equivalent calls break autograd's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.contract.data import Rule, RuleTrial, large_factor
from gradcheck_cli.checks.failures import headline, is_broken_backward, is_refusal
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Size, Status
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.formats import Format, coarsest
from gradcheck_cli.rounding.tolerances import breach_limit


class _Words(NamedTuple):
    call: str  # the unusual call, as a list of what was not checked names it
    when: str  # the same as a clause, for a backward that raises
    claim: str  # for wrong numbers
    remedy: str


_LINEAR = (
    "Multiply each term by grad_output exactly once, never clip or normalise it, and start sums from zero."
)
_STRIDES = "Call .contiguous() on {tensor} before the kernel gets it, or pass its strides along."
_IN_PYTHON = (
    "Look for code that depends on the memory layout of {tensor}: as_strided, a raw pointer, or a write "
    "into the result of reshape or flatten, which copies a tensor that is not contiguous."
)
_RESHAPE = "Use reshape in place of view, since {tensor} may have any layout."
# In the order in which a finding words them.
_RULES: dict[Rule, _Words] = {
    "thread": _Words(
        "a backward in the forward's thread",
        "it runs in the forward's thread",
        "The result for {name} depends on the thread that runs the backward.",
        "Keep what the backward needs on ctx, and not in thread-local state.",
    ),
    "zero": _Words(
        "a zero grad_output",
        "grad_output is zero",
        "The gradient of {name} is not zero when grad_output is zero.",
        _LINEAR,
    ),
    "sign": _Words(
        "a negated grad_output",
        "grad_output is negated",
        "The gradient of {name} does not follow the sign of grad_output.",
        _LINEAR,
    ),
    "scale": _Words(
        "a large grad_output",
        "grad_output is large",
        "The gradient of {name} does not scale with grad_output.",
        _LINEAR,
    ),
    "sum": _Words(
        "a partly zero grad_output",
        "part of grad_output is zero",
        "The gradient of {name} is not the sum of what each element of grad_output contributes.",
        _LINEAR,
    ),
    "cotangent-layout": _Words(
        "a grad_output that is not contiguous",
        "grad_output is not contiguous",
        "The backward assumes that grad_output is contiguous.",
        _STRIDES,
    ),
    "input-layout": _Words(
        "an input that is not contiguous",
        "{name} is not contiguous, although the forward takes it",
        "The {stage} assumes that {name} is contiguous.",
        _STRIDES,
    ),
    "drawn-layout": _Words(
        "a contiguous input",
        "{name} is contiguous, although the forward takes it",
        "The {stage} assumes that {name} is contiguous, and it is not.",
        _STRIDES,
    ),
    "frozen": _Words(
        "an input that does not require grad",
        "an input does not require grad",
        "The result for {name} changes with which inputs require grad.",
        "Compute each gradient whenever its own entry of ctx.needs_input_grad is set.",
    ),
    "undefined": _Words(
        "a grad_output of None",
        "grad_output is None, as it is for an output that nothing uses",
        "The gradient of {name} is not zero when grad_output is None.",
        "Treat a grad_output of None as zeros, or leave ctx.set_materialize_grads on.",
    ),
}
_GIVE_ZERO = ("zero", "undefined")
_NOT_VIEWABLE = "view size is not compatible"
_WRITES_INTO_STRIDE_ZERO = "more than one element of the written-to tensor"


def _is_breach(comparison: RuleTrial, narrowest: Format, max_error: float) -> bool:
    spread = comparison.spread
    if spread is None:
        return False
    if comparison.rule in _GIVE_ZERO:
        return spread.size > spread.noise
    return spread.beyond_noise > breach_limit(coarsest(spread.format, narrowest), max_error)


def _raises_by_mistake(comparison: RuleTrial, point: Point) -> bool:
    """Whether the unusual call's backward raised, and that is neither a refusal nor work in place."""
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
    """Returns the comparisons that break a rule, the one that a finding should word first."""
    found = [c for c in comparisons if _is_breach(c, narrowest, max_error)]
    raised = [c for c in comparisons if _raises_by_mistake(c, point)]
    return sorted(found + raised, key=lambda comparison: list(_RULES).index(comparison.rule))


def _is_nan_for_zero(comparison: RuleTrial) -> bool:
    return comparison.rule == "zero" and comparison.spread is not None and math.isinf(comparison.spread.size)


def spoils_jacobian(breach: RuleTrial) -> bool:
    """Whether the one-hot Jacobian is then wrong too, so that its errors would only be the breach's echo."""
    rules = ("zero", "sign", "scale", "drawn-layout", "thread")
    return breach.rule in rules and breach.spread is not None and not _is_nan_for_zero(breach)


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
    return f"{comparison.circumstance} The {what} was {percent(spread.relative)} off the usual call's."


def _place(comparison: RuleTrial) -> Place | None:
    return comparison.relaid or (comparison.spread.place if comparison.spread else None)


def _summary(comparison: RuleTrial) -> str:
    place = _place(comparison)
    name = place.name if place else "the output"
    if comparison.spread is None:
        return f"The backward fails when {_RULES[comparison.rule].when.format(name=name)}."
    if _is_nan_for_zero(comparison):
        return f"The gradient of {name} is not finite when grad_output is zero, as under a masked loss."
    return _RULES[comparison.rule].claim.format(name=name, stage=comparison.spread.stage)


def _remedy(comparison: RuleTrial) -> str:
    remedy, failure = _RULES[comparison.rule].remedy, comparison.failure
    if _is_nan_for_zero(comparison):
        return "Look for a division by grad_output or by its norm, and for 0 * inf."
    if remedy == _LINEAR and failure:
        return "Make the backward take any values in grad_output: the caller cannot choose them."
    if remedy == _STRIDES and failure and _NOT_VIEWABLE in failure.message:
        remedy = _RESHAPE
    elif remedy == _STRIDES and not (failure or comparison.in_kernel):
        remedy = _IN_PYTHON
    return remedy.format(tensor=comparison.relaid.name if comparison.relaid else "grad_output")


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
        remedy=_remedy(first),
        conditions=conditions,
        rule="contiguous-input" if first.relaid else None,
        size=Size(error) if math.isfinite(error) else None,
    )


def calls_not_compared(comparisons: Sequence[RuleTrial], point: Point) -> Outcome:
    """Returns an obligation for each kind of call that raised and is no breach, and notes on refusals."""
    obligations, notes = list[Obligation](), []
    for comparison in comparisons:
        failure, call = comparison.failure, _RULES[comparison.rule].call
        if not failure or _raises_by_mistake(comparison, point) or any(o.what == call for o in obligations):
            continue
        if failure.is_ours:
            why = f"gradcheck-doctor itself failed: {headline(failure)}"
            obligations.append(Obligation(call, Status.OUR_BUG, why))
        else:
            who = "backward" if failure.stage == "backward" else "op"
            obligations.append(Obligation(call, Status.REFUSED, "the op refuses it"))
            notes.append(f"The {who} refuses {call}: {headline(failure)}")
    return Outcome(notes=notes, obligations=obligations)


def diagnose_accumulation(point: Point, place: Place, error: float) -> Finding:
    return finding(
        "wrong-gradient",
        "contract",
        f"The backward does not add to what {place.name}.grad already holds.",
        [f"Two equal backward passes should double it, and the result is {percent(error)} off."],
        point,
        place,
        remedy="Add to .grad where it is not None, or gradient accumulation and shared weights lose updates.",
        size=Size(error),
        conditions={"replaces_grad": True},
    )
