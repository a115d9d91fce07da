"""Orders an op's findings, drops those that may not stand, and decides the verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradcheck_cli.catalog import precedence
from gradcheck_cli.model import Finding, Fix, Obligation, OpResult, Status, Unchecked

_MOST_OF_A_KIND = 16  # a baseline knows only the findings that were reported
_MOST_NAMED = 3  # in the headline; `unchecked` has them all
_REMEDIES = {
    Status.FAILED: "Remove what stopped that check, or do not ask for it, and run again.",
    Status.CUT: "Raise the budget, or check fewer seeds, fewer dtypes or smaller inputs.",
    Status.OUR_BUG: "Please report this failure of gradcheck-doctor.",
}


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


def decide(op: OpResult, obligations: Iterable[Obligation] = ()) -> OpResult:
    """Returns the op with the verdict that its findings and obligations earn, and with `unchecked`.

    The first finding gives the verdict. But `pass` and the harmless verdicts vouch for everything that was
    asked for, so one obligation that failed or was cut makes them `inconclusive`. An op may be decided again,
    with more obligations or fewer findings.
    """
    left = (Unchecked(o.what, o.why, o.status) for o in obligations if o.status is not Status.CHECKED)
    by_subject: dict[tuple[str, Status], Unchecked] = {}
    for each in (*op.unchecked, *left):
        by_subject.setdefault((each.what, each.status), each)
    unchecked = sorted(by_subject.values(), key=lambda each: not each.status.forbids_pass)
    op = replace(op, unchecked=unchecked)
    if op.verdict == "skipped":
        return op
    findings = [found for found in op.findings if "unearned" not in found.conditions]
    if (not findings or findings[0].defect is False) and (
        owed := [each for each in unchecked if each.status.forbids_pass]
    ):
        findings = [_unearned(owed), *findings]
        op = replace(op, fix=Fix(_REMEDIES[owed[0].status]), resolution=None)
    if not findings:
        return replace(op, verdict="pass", cause=None, defect=False, findings=[])
    first = findings[0]
    return replace(op, verdict=first.verdict, cause=first.cause, defect=first.defect, findings=findings)


def _unearned(owed: list[Unchecked]) -> Finding:
    subjects = list(dict.fromkeys(each.what for each in owed))
    more = f", and {len(subjects) - _MOST_NAMED:,} more" if len(subjects) > _MOST_NAMED else ""
    summary = f"No defect was found, but this was not checked: {', '.join(subjects[:_MOST_NAMED])}{more}."
    return Finding("inconclusive", None, None, summary, conditions={"unearned": True})
