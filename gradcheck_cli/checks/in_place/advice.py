"""What to do about in-place work: stop it, or declare it."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.results.model import Finding, Fix

_REMEDIES = {
    "overwrites-input": "Write into a new tensor, or call ctx.mark_dirty on the input and return it.",
    "overwrites-cotangent": "Clone grad_output before any in-place operation on it.",
    "single-backward": "Leave what ctx holds unchanged in the backward, or raise an error on a second one.",
}


def advise(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    remedy = _REMEDIES.get(findings[0].rule or "")
    return Fix(f"{remedy} The values are checked either way.") if remedy else None
