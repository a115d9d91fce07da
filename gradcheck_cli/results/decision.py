"""The one place that orders an op's findings, and turns them and its obligations into its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradcheck_cli.results.catalog import precedence
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Size, Status
from gradcheck_cli.results.phrases import listed

_MOST_NAMED = 3  # in the headline; `unchecked` has them all
_MOST_OF_A_KIND = 16  # a baseline knows only the findings that were reported
_REMEDIES = {
    Status.FAILED: "See why under Unchecked. Remove that obstacle or leave that check out, and run again.",
    Status.CUT: "Raise the budget, or check smaller inputs.",
    Status.OUR_BUG: "Please report this failure of gradcheck-doctor.",
}


def decide(op: OpResult, obligations: Iterable[Obligation] = ()) -> OpResult:
    """Returns the op with the verdict that its findings and obligations earn, and with `unchecked`.

    The first finding gives the verdict. But `pass` and the harmless verdicts vouch for everything that was
    asked for, so one obligation that failed or was cut makes them `inconclusive`. An op may be decided again,
    with more obligations or fewer findings.
    """
    by_subject: dict[tuple[str, Status], Obligation] = {}
    for each in (*op.unchecked, *obligations):
        if each.status is not Status.CHECKED:
            by_subject.setdefault((each.what, each.status), each)
    unchecked = sorted(by_subject.values(), key=lambda each: not each.status.forbids_pass)
    op = replace(op, unchecked=unchecked)
    if op.verdict == "skipped":
        return op
    findings = [found for found in op.findings if not is_unearned(found)]
    owed = [each for each in unchecked if each.status.forbids_pass]
    if owed and (not findings or findings[0].defect is False):
        subjects = listed(list(dict.fromkeys(each.what for each in owed)), _MOST_NAMED)
        summary = f"No defect was found, but this was not checked: {subjects}."
        findings.insert(0, Finding("inconclusive", None, None, summary, conditions={"unearned": True}))
        op = replace(op, fix=Fix(_REMEDIES[owed[0].status]), resolution=None)
    if not findings:
        return replace(op, verdict="pass", cause=None, defect=False, findings=[])
    first = findings[0]
    return replace(op, verdict=first.verdict, cause=first.cause, defect=first.defect, findings=findings)


def is_unearned(found: Finding) -> bool:
    """Whether `decide` made the finding, which only repeats what `unchecked` holds."""
    return "unearned" in found.conditions


def _rank(finding: Finding) -> int:
    # The causes of a precision finding have no order of their own: the commonest was found first.
    cause = "roundoff" if finding.verdict == "precision" else finding.cause
    return precedence(finding.verdict, cause)


def _kind(finding: Finding) -> tuple[object, ...]:
    """Returns what two findings share if one may stand for the other."""
    raises = "raises_in_backward" in finding.conditions
    return finding.verdict, finding.cause, finding.rule, finding.mode, raises


def _adds_to(candidate: Finding, alike: Sequence[Finding]) -> bool:
    """Whether it names another input than those of its kind, or has a much larger error in the same one."""
    if candidate.cause not in ("value", "non-finite") and not candidate.rule:
        return False
    error = Size(candidate.size.error if candidate.size else None)
    return all(f.size and error.outgrows(f.size) for f in alike if f.input == candidate.input)


def settle(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the findings to report, worst first. Of several alike the earliest stays."""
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
        # A doubt adds nothing to a defect.
        return [f for f in kept if f.verdict != "inconclusive" or f.cause or "ours" in f.conditions]
    return kept


def contradicted(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the harmless findings if the gradient was shown wrong in another dtype or size, else none."""
    refuted = any(finding.cause in ("value", "non-finite", "race", "state") for finding in findings)
    return [finding for finding in findings if refuted and finding.defect is False]
