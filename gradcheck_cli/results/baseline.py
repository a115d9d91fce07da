"""Sets aside the findings that an earlier report already holds, so that only new ones reach the gate.

Where it is in doubt whether a finding is the known one, it is new.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradcheck_cli.results import catalog
from gradcheck_cli.results.decision import decide, is_unearned
from gradcheck_cli.results.gate import expect_met
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status, Verdict, label
from gradcheck_cli.rounding.formats import format_of

_FIGURES_AND_PATHS = re.compile(r"\S*/\S*|[-+]?\b\d[\w.,+-]*")
_BASICS = ("repeatability", "contract", "gradient")  # what an earlier defect can keep from being examined
_GROWN = "The baseline has this finding, but its error or extent is now several times larger."

_Lines = tuple[str | None, str | None]


@dataclass(frozen=True)
class Entry:
    """A known finding, as a report lists it."""

    op: str
    verdict: Verdict
    cause: str | None
    rule: str | None
    mode: str | None
    input: str | None
    summary: str

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.rule, self.mode, self.input)))
        return f"{self.op}: {label(self)}" + (f" ({details})" if details else "")


@dataclass(frozen=True)
class Unmatched:
    """The baseline's entries that did not occur in a run."""

    no_longer_found: list[Entry]
    not_checked: list[Entry]  # their op was absent, skipped or unsettled


@dataclass
class _Known:
    op: OpResult
    finding: Finding
    has_occurred: bool = False


class Baseline:
    """The known findings. It remembers which have occurred, so each run needs its own."""

    def __init__(self, ops: Sequence[OpResult]) -> None:
        self._known: dict[str, list[_Known]] = {}  # by op
        self._known_gaps: set[tuple[str, str]] = set()  # an op, and what could not be checked in it
        for op in ops:
            key = op.identity or op.name
            for found in (found for found in (*op.findings, *op.allowed) if not is_unearned(found)):
                self._known.setdefault(key, []).append(_Known(op, found))
            self._known_gaps |= {
                (key, gap.what) for gap in op.unchecked if gap.status in (Status.FAILED, Status.ALLOWED)
            }
        self._claimed: dict[tuple[str, _Lines], _Lines] = {}  # an op's old lines -> its new ones
        self._settled: set[str] = set()

    def knows(self, identity: str) -> bool:
        return identity in self._known or any(key == identity for key, _ in self._known_gaps)

    def apply(self, ops: Sequence[OpResult]) -> list[OpResult]:
        """Returns the ops with their known findings in `allowed`, and the verdicts of the rest."""

        def has_moved(at: int) -> bool:
            return all(known.op.name != ops[at].name for known in self._known.get(self._key(ops[at]), ()))

        # Of several calls of one function, those that stayed on their lines are matched first.
        judged = {at: self._judged(ops[at]) for at in sorted(range(len(ops)), key=has_moved)}
        return [judged[at] for at in range(len(ops))]

    def unmatched(self) -> Unmatched:
        lists = Unmatched([], [])
        for key, entries in self._known.items():
            for op, f in ((known.op, known.finding) for known in entries if not known.has_occurred):
                entry = Entry(op.name, f.verdict, f.cause, f.rule, f.mode, f.input, f.summary)
                (lists.no_longer_found if key in self._settled else lists.not_checked).append(entry)
        return lists

    def _key(self, op: OpResult) -> str:
        # A report from before identities were written knows each op by its name alone.
        return op.identity if op.identity and op.identity in self._known else op.name

    def _alike(self, op: OpResult, found: Finding, *, outgrown: bool) -> list[_Known]:
        """Returns the entries for this finding: those that cover its size, or those that it has outgrown."""
        same = (known for known in self._known.get(self._key(op), ()) if _is_same(known.finding, found))
        return [known for known in same if _outgrows(found, known.finding) == outgrown]

    def _judged(self, op: OpResult) -> OpResult:
        """Notes which entries occur in the op, and returns it without what is known."""
        if op.defect is not None and op.verdict != "skipped":
            self._settled.add(self._key(op))
        for found in op.allowed:
            self._claim(op, found)
        known = [found for found in op.findings if self._claim(op, found)]
        if expect_met(op):
            return op
        findings = [found if found in known else self._as_grown(op, found) for found in op.findings]
        gaps = [self._as_known(op, gap) for gap in op.unchecked]
        judged = replace(op, findings=findings, unchecked=gaps)
        return _without(judged, known) if known or gaps != op.unchecked else judged

    def _as_known(self, op: OpResult, gap: Obligation) -> Obligation:
        """Sets aside a check that failed before too. What was cut, or lost to our bug, is never known."""
        is_known = gap.status is Status.FAILED and (op.identity or op.name, gap.what) in self._known_gaps
        return replace(gap, status=Status.ALLOWED) if is_known else gap

    def _as_grown(self, op: OpResult, found: Finding) -> Finding:
        """Says so if an entry has this finding, but much smaller. That entry has then occurred."""
        smaller = self._alike(op, found, outgrown=True)
        for known in smaller:
            known.has_occurred = True
        return replace(found, evidence=list(dict.fromkeys([_GROWN, *found.evidence]))) if smaller else found

    def _claim(self, op: OpResult, found: Finding) -> bool:
        """Whether the finding is known. Each line in the baseline answers for one line of today's code."""
        key, here, alike = self._key(op), _lines(op, found), self._alike(op, found, outgrown=False)
        places = [_lines(known.op, known.finding) for known in alike]
        own = [place for place in places if self._claimed.get((key, place)) == here]
        free = [place for place in places if (key, place) not in self._claimed]
        if not (own or free):
            return False
        chosen = min(own or free, key=lambda place: place != here)
        self._claimed[key, chosen] = here
        for known, place in zip(alike, places, strict=True):
            known.has_occurred |= place == chosen
        return True


def _lines(op: OpResult, found: Finding) -> _Lines:
    """Returns the op's line, and the finding's own if it lies in a training step, which has many."""
    return op.declared_at, found.location if _is_in_step(found) else None


def _is_in_step(found: Finding) -> bool:
    """Whether a scan saw it in the step itself, and not on an op's call made alone."""
    return found.step is not None and found.dtype is None


def _is_same(known: Finding, found: Finding) -> bool:
    """Whether the baseline's entry stands for today's finding, whatever their sizes and lines."""
    if (known.verdict, known.cause, known.mode) != (found.verdict, found.cause, found.mode):
        return False
    if found.defect is False:
        return True  # which input meets a kink or a rounding first is chance
    if found.defect is None:
        # Where the op was not examined, for want of time or through our bug, a match would hide anything.
        was_examined = "ours" not in found.conditions and (found.verdict == "error" or bool(found.evidence))
        return was_examined and _has_same_subject(known, found)
    if (_is_in_step(found) or found.verdict == "memory") and not _has_same_subject(known, found):
        return False
    return _breaks_same_rule(known, found) and _place(known) == _place(found) and _covers_dtype(known, found)


def _outgrows(found: Finding, known: Finding) -> bool:
    return bool(found.size and known.size and found.size.outgrows(known.size))


def _has_same_subject(known: Finding, found: Finding) -> bool:
    """Whether two errors, doubts, memory errors or findings in a step are about the same thing."""
    before, now = known.conditions, found.conditions
    if "subject" in before:
        return before["subject"] == now.get("subject")
    if "stage" in before:
        raised = [_without_figures(conditions.get("raised", "")) for conditions in (before, now)]
        return before["stage"] == now.get("stage") and (found.verdict == "memory" or raised[0] == raised[1])
    return _subject_in_words(known) == _subject_in_words(found)


def _subject_in_words(found: Finding) -> list[str]:
    """Returns what to match by where an earlier release stored neither a `subject` nor a `stage`."""
    if found.verdict == "memory":
        return re.findall("forward|backward", found.summary.lower())[:1]
    error = found.evidence[:1] if found.verdict == "error" else []
    return _without_figures(" ".join([found.summary, *error]))


def _without_figures(text: str) -> list[str]:
    return _FIGURES_AND_PATHS.sub("", text).split()


def _breaks_same_rule(known: Finding, found: Finding) -> bool:
    """Whether the finding breaks no rule of autograd's, and misreads no input, that the entry did not."""
    before, now = known.conditions, found.conditions
    for listed, broken in (
        (before.get("rules"), now.get("rules")),
        (before.get("relaid"), now.get("relaid")),
    ):
        if listed is not None and not set(broken or ()) <= set(listed):
            return False
    if ("raises_in_backward" in before) != ("raises_in_backward" in now):
        return False
    # A breach of the contract names its rule in `conditions`, and did before findings had a `rule`.
    if before.get("rule") and now.get("rule"):
        return before["rule"] == now["rule"] and known.rule in (None, found.rule)
    return known.rule == found.rule


def _place(found: Finding) -> tuple[object, ...]:
    """Returns the input, the order of derivative and the module. Numbered blocks share their defects."""
    return found.input, found.check == "gradgradcheck", re.sub(r"\d+", "", found.module or "")


def _covers_dtype(known: Finding, found: Finding) -> bool:
    """Whether the dtype is no news. A wrong formula also shows in narrower ones, but not the reverse."""
    by_dtype = found.cause in ("value", "non-finite") or "raises_in_backward" in found.conditions
    if not by_dtype or not known.dtype or known.dtype == found.dtype:
        return True
    if not found.dtype or ("complex" in known.dtype) != ("complex" in found.dtype):
        return False
    try:
        return format_of(found.dtype).eps >= format_of(known.dtype).eps
    except ValueError:
        return False


def _without(op: OpResult, known: list[Finding]) -> OpResult:
    """Returns the op with these findings set aside, and with the verdict and the advice of the rest."""
    rest = [found for found in op.findings if found not in known and not is_unearned(found)]
    notes = list(op.notes)
    if known:
        notes.append(f"Known from the baseline: {', '.join(dict.fromkeys(map(label, known)))}.")
    if op.checked and op.defect and (unexamined := [name for name in _BASICS if name not in op.checked]):
        notes.append(f"That defect prevents these checks: {', '.join(unexamined)}.")
    fix = op.fix
    if rest[:1] != op.findings[:1]:  # the fix was for that one
        remedies = (f.conditions.get("remedy", e.remedy) for f in rest for e in catalog.lookup(label(f)))
        fix = next(map(Fix, remedies), None)
    return decide(replace(op, findings=rest, allowed=[*op.allowed, *known], notes=notes, fix=fix))
