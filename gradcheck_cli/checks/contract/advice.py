"""What to change in an op, by the rule that it breaks."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.contract.data import Rule
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.results.model import Finding, Fix

_LINEAR = "Each gradient must be linear in grad_output: multiply by it once, and never clip or normalise it."
_INPUT_LAYOUT = (
    "Call .contiguous() on the input before handing its pointer to a kernel, or pass its strides along."
)
_REMEDIES: dict[Rule, str] = {
    "thread": "Keep what the backward needs on ctx, and not in thread-local state.",
    "zero": _LINEAR,
    "sign": _LINEAR,
    "scale": _LINEAR,
    "sum": _LINEAR,
    "cotangent-layout": "Call .contiguous() on grad_output before handing its pointer to a kernel.",
    "input-layout": _INPUT_LAYOUT,
    "drawn-layout": _INPUT_LAYOUT,
    "frozen": "Compute each gradient whenever its own entry of ctx.needs_input_grad is set.",
    "undefined": "Treat a grad_output of None as zeros, or leave ctx.set_materialize_grads on.",
}
_ACCUMULATE = "Add to .grad where it is not None, or gradient accumulation and shared weights lose updates."
_RAISES = (
    "The backward must take whatever its forward took, with any grad_output. Look at the dtypes and shapes "
    "of what it saved. If it cannot, have the forward refuse those inputs."
)


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    first = findings[0]
    if first.cause == "contract" and first.conditions.get("raises_in_backward"):
        return advice_for(first, _RAISES)
    if "replaces_grad" in first.conditions:
        return advice_for(first, _ACCUMULATE)
    rule = first.conditions.get("rule")
    return advice_for(first, _REMEDIES[rule]) if rule in _REMEDIES else None
