"""Orders an op's findings, and drops those that may not stand."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.results.catalog import precedence
from gradcheck_cli.results.model import Finding, Size

_MOST_OF_A_KIND = 16  # a baseline knows only the findings that were reported


def _rank(finding: Finding) -> int:
    # The causes of a precision finding have no order of their own: the commonest was found first.
    cause = "roundoff" if finding.verdict == "precision" else finding.cause
    return precedence(finding.verdict, cause)


def _kind(finding: Finding) -> tuple[object, ...]:
    return (
        finding.verdict,
        finding.cause,
        finding.rule,
        finding.mode,
        "raises_in_backward" in finding.conditions,
    )


def _adds_to(candidate: Finding, alike: Sequence[Finding]) -> bool:
    """Whether it names another input than those of its kind, or has a much larger error in the same one."""
    if candidate.cause not in ("value", "non-finite") and not candidate.rule:
        return False
    error = Size(candidate.size.error if candidate.size else None)
    return all(f.size and error.outgrows(f.size) for f in alike if f.input == candidate.input)


def settle(findings: Sequence[Finding]) -> list[Finding]:
    """The findings to report. Of several alike the earliest stays, so pass the smallest cases first."""
    kept: list[Finding] = []
    for candidate in sorted(findings, key=_rank):
        alike = [f for f in kept if _kind(f) == _kind(candidate)]
        if not alike or (_adds_to(candidate, alike) and len(alike) < _MOST_OF_A_KIND):
            kept.append(candidate)
    if kept and kept[0].cause == "out-of-bounds":
        kept = [finding for finding in kept if finding.cause != "crash"]  # only its echo
    explained = {f.conditions["raised"] for f in kept if f.mode and f.defect and "raised" in f.conditions}
    kept = [f for f in kept if f.mode or f.conditions.get("raised") not in explained]  # a mode's echo
    if any(finding.defect for finding in kept):
        return [
            f for f in kept if f.verdict != "inconclusive" or f.cause or "ours" in f.conditions
        ]  # a doubt adds nothing
    return kept


def contradicted(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the harmless findings if the gradient was shown wrong in another dtype or size, else none."""
    refuted = any(finding.cause in ("value", "non-finite", "race", "state") for finding in findings)
    return [finding for finding in findings if refuted and finding.defect is False]
