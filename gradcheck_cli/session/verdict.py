"""Orders an op's findings, and drops those that may not stand."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.catalog import precedence
from gradcheck_cli.model import Finding

_MOST_OF_A_KIND = 16  # a baseline knows only the findings that were reported


def _rank(finding: Finding) -> int:
    # The causes of a precision finding have no order of their own: the commonest was found first.
    cause = "roundoff" if finding.verdict == "precision" else finding.cause
    return precedence(finding.verdict, cause)


def _kind(finding: Finding) -> tuple[str | None, ...]:
    return finding.verdict, finding.cause, finding.rule, finding.mode


def settle(findings: Sequence[Finding]) -> list[Finding]:
    """The findings to report. Of several alike the earliest stays, so pass the smallest cases first."""
    kept: list[Finding] = []
    for candidate in sorted(findings, key=_rank):
        alike = [f for f in kept if _kind(f) == _kind(candidate)]
        another_input = (candidate.cause == "value" or candidate.rule) and all(
            f.input != candidate.input for f in alike
        )
        if not alike or (another_input and len(alike) < _MOST_OF_A_KIND):
            kept.append(candidate)
    if kept and kept[0].cause == "out-of-bounds":
        kept = [finding for finding in kept if finding.cause != "crash"]  # only its echo
    quoted = {f.evidence[0] for f in kept if f.mode and f.defect and f.evidence}
    kept = [f for f in kept if f.verdict != "error" or quoted.isdisjoint(f.evidence[:1])]  # a mode's echo
    if any(finding.defect for finding in kept):
        return [
            f for f in kept if f.verdict != "inconclusive" or f.cause or "ours" in f.conditions
        ]  # a doubt adds nothing
    return kept


def contradicted(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the harmless findings if the gradient was shown wrong in another dtype or size, else none."""
    refuted = any(finding.cause in ("value", "non-finite", "race", "state") for finding in findings)
    return [finding for finding in findings if refuted and finding.defect is False]
