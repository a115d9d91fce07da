"""What to change in a backward, by the pattern of its error."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.results.model import Finding, Fix

_REMEDIES = {
    "random": "The backward draws new random numbers, such as another dropout mask. Save the forward's "
    "mask on ctx, or save the generator's state in the forward and restore it before you recompute, as "
    "torch.utils.checkpoint does.",
    "zero": "A term is missing, or a path is cut by detach, .data, no_grad or a None in place of a gradient.",
    "sign": "Look for a lost minus sign, or for the operands of a difference in the wrong order.",
    "factor": "The formula is right up to a constant: look for a scale, a count or a mean's divisor.",
    "conjugate": "Autograd wants grad_output times the conjugate of the derivative.",
    "flat": "A flat forward has a derivative of zero.",
    "isolated": "Look at the branch that handles this very value: a mask, a clamp or an equality test.",
    "tie": "Divide the gradient by the number of tied elements, or give all of it to exactly one of them.",
    "thin": "Look for a small term that every element shares, such as label smoothing's or a mean's.",
}

_BY_RULE = {
    "surrogate": "The backward is not the forward's derivative, which is as meant in a straight-through "
    "estimator or a gradient reversal. To check one, write it in plain torch as the reference and set "
    "surrogate to true.",
    "stop-gradient": "The gradient leaves out a path that the output depends on, which is as meant for a "
    "teacher's or a target's values. If it is not meant, compute that value without detach, .data, .item() "
    "or no_grad. When the rule is allowed, the gradient is still checked with that value held fixed.",
}


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    first = findings[0]
    if remedy := _BY_RULE.get(first.rule or ""):
        return Fix(f"Look at {first.location}. {remedy}" if first.location else remedy)
    remedy = _REMEDIES.get(findings[0].conditions.get("pattern", ""))
    return advice_for(findings[0], remedy) if remedy and findings[0].cause == "value" else None
