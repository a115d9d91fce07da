"""The one place that turns an op's findings and obligations into its verdict."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status, Unchecked
from gradcheck_cli.results.phrases import listed

_MOST_NAMED = 3  # in the headline; `unchecked` has them all
_REMEDIES = {
    Status.FAILED: "Remove what stopped that check, or do not ask for it, and run again.",
    Status.CUT: "Raise the budget, or check fewer seeds, fewer dtypes or smaller inputs.",
    Status.OUR_BUG: "Please report this failure of gradcheck-doctor.",
}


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
    findings = [found for found in op.findings if not is_unearned(found)]
    owed = [each for each in unchecked if each.status.forbids_pass]
    if owed and (not findings or findings[0].defect is False):
        findings = [_unearned(owed), *findings]
        op = replace(op, fix=Fix(_REMEDIES[owed[0].status]), resolution=None)
    if not findings:
        return replace(op, verdict="pass", cause=None, defect=False, findings=[])
    first = findings[0]
    return replace(op, verdict=first.verdict, cause=first.cause, defect=first.defect, findings=findings)


def is_unearned(found: Finding) -> bool:
    """Whether `decide` made the finding, which only repeats what `unchecked` holds."""
    return "unearned" in found.conditions


def _unearned(owed: list[Unchecked]) -> Finding:
    subjects = list(dict.fromkeys(each.what for each in owed))
    summary = f"No defect was found, but this was not checked: {listed(subjects, _MOST_NAMED)}."
    return Finding("inconclusive", None, None, summary, conditions={"unearned": True})
