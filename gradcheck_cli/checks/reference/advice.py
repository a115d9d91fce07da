"""What to look for in a kernel, by the way in which it disagrees."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.intent import may_be_intended
from gradcheck_cli.results.model import Finding, Fix

_REMEDIES = {
    "non-finite": "Look for an exp without the maximum subtracted, 0 * inf, a division by an empty count, "
    "and a square or a sum that overflows the dtype.",
    "zero": "Those entries are never written, or a mask or a None drops their term.",
    "sign": "Look for a lost minus sign, or for the operands of a difference in the wrong order.",
    "factor": "The formula is right up to a constant: look for a scale, a count or a mean's divisor.",
    "steady": "Look for a small term that is missing, a wrong count, or a sum in 16 bits that stops growing.",
    "noisy": "Look for a long sum that is kept in 16 bits, and accumulate it in float32. "
    "Otherwise a small term is missing, or one row of a sum.",
    "total": "Divide the gradient by the number of tied elements, or give all of it to exactly one of them.",
    "detached": "Look for detach(), .data, no_grad or mark_non_differentiable on the way to that output.",
    "entries": "Look at the code that handles those entries: a last block's mask, a bound, a stride, "
    "an index or a branch. If they lie all over, check the formula, and keep its sums in float32.",
}


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    first = findings[0]
    if (remedy := _REMEDIES.get(first.conditions.get("disagreement", ""))) is None:
        return None
    if may_be_intended(first):
        return Fix(remedy)
    # Only a gradient can be held to a third party, the forward's slope.
    blame = "this is a bug in the op" if first.input else "the op and the reference compute different things"
    return Fix(f"{remedy} No tolerance will help: {blame}.")
