"""Merges what the ranks saw in the step, and what the checks found alone, into one result for each op."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradcheck_cli import disk
from gradcheck_cli.capture.calls import MESSAGE_LENGTH
from gradcheck_cli.catalog import entry_for, precedence
from gradcheck_cli.model import WHOLE_STEP, Finding, Fix, OpResult
from gradcheck_cli.phrases import count
from gradcheck_cli.scan.journal import STATE_ADVICE, Case, SeenOp, Site, finding_at, kind_of
from gradcheck_cli.scan.training import Training

_MOST_OF_A_KIND = 3  # lines at which one op has the same fault
_HARMLESS = " That harms nothing in this graph."
_UNEXAMINED = "The script's process ended before the op could be checked there, and no worker can load it."

Ranked = tuple[int | None, Finding]


def _merged(found: Iterable[Ranked]) -> list[Finding]:
    """Returns one of each finding, the earliest, with the ranks that have it."""
    alike: dict[object, list[Ranked]] = {}
    for rank, finding in sorted(found, key=lambda entry: entry[1].step or 0):
        alike.setdefault(kind_of(finding), []).append((rank, finding))
    merged = []
    for entries in alike.values():
        first, ranks = entries[0][1], sorted({rank for rank, _ in entries if rank is not None})
        said = [f"Seen on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}."] if ranks else []
        merged.append(replace(first, evidence=[*first.evidence, *said]))
    kinds = [kind_of(finding)[:-1] for finding in merged]
    return [finding for at, finding in enumerate(merged) if kinds[:at].count(kinds[at]) < _MOST_OF_A_KIND]


def _placed(finding: Finding, case: Case, op: SeenOp) -> Finding:
    """Returns a finding of the checks, with the model's call that it was made on."""
    site, own_line = case.site, finding.location or op.defined_at
    where = f"The {'fault' if finding.location else 'op'} is at {own_line}."
    evidence = [
        *finding.evidence,
        f"This is the model's call {op.name}({case.call}), made alone.",
        *case.notes,
        *([where] if own_line else []),
        *([f"The model's line leads to {site.library_line}."] if site.library_line else []),
    ]
    return replace(
        finding,
        evidence=evidence,
        location=site.line or own_line,
        module=site.module,
        step=site.step,
        seed=None,
        check=None,
    )


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    kinds: dict[object, Finding] = {}
    for finding in findings:
        kinds.setdefault((finding.verdict, finding.cause, finding.rule, finding.mode, finding.input), finding)
    return list(kinds.values())


def _result(name: str, findings: list[Finding], fixes: Sequence[tuple[Finding, Fix | None]] = ()) -> OpResult:
    findings = sorted(findings, key=lambda finding: precedence(finding.verdict, finding.cause))
    if not findings:
        return OpResult(name, "pass", None, False)
    first = findings[0]
    offered = (
        fix for finding, fix in fixes if (finding.verdict, finding.cause) == (first.verdict, first.cause)
    )
    advice = first.conditions.get("advice")
    fix = Fix(advice) if advice else next(offered, None) or Fix(entry_for(first.verdict, first.cause).remedy)
    return OpResult(name, first.verdict, first.cause, first.defect, findings, fix=fix)


def op_result(
    seen: Sequence[tuple[int | None, SeenOp]],
    cases: Sequence[tuple[Case, OpResult | None]],
    allow: Sequence[str],
) -> OpResult:
    """Returns the result for one custom op. `seen` has each rank's view of it, and `cases` the checks'."""
    op = seen[0][1]
    examined = [(case, result) for case, result in cases if result]
    in_step = _merged((rank, finding) for rank, each in seen for finding in each.findings)
    if op.defined_at:
        in_step = [replace(f, evidence=[*f.evidence, f"The op is at {op.defined_at}."]) for f in in_step]
    notes = [note for _, each in seen for note in each.notes]
    notes = [note + _HARMLESS * (note.startswith("In place") and not in_step) for note in notes]
    is_vouched_for = any(result.defect is False for _, result in examined)
    alone = []
    for case, result in examined:
        if result.verdict == "inconclusive" and is_vouched_for and not _is_doubt(result):
            notes.append(f"{op.name}({case.call}) settled nothing: {result.findings[0].summary}")
        else:
            alone += [_placed(finding, case, op) for finding in result.findings]
    if any(finding.cause == "state" for finding in alone):
        in_step = list(map(_as_shared_state, in_step))
    # The step shows where the harm is done, so its finding stands for the same one made alone.
    shown = {(finding.verdict, finding.cause) for finding in in_step}
    findings = [*in_step, *(f for f in _distinct(alone) if (f.verdict, f.cause) not in shown)]
    if cases and not examined:
        findings.append(
            finding_at(op.site, "inconclusive", None, _UNEXAMINED, [], "Mend the script's crash.")
        )
    if any(finding.defect for finding in findings):
        findings = [f for f in findings if f.defect or "ours" in f.conditions]
    allowed = [_placed(f, case, op) for case, result in examined for f in result.allowed if f.rule in allow]
    fixes = [(result.findings[0], result.fix) for _, result in examined if result.findings]
    merged = _result(op.name, findings, fixes)
    if not cases:
        obstacle = next((each.obstacle for _, each in seen if each.obstacle), "the script ended first")
        notes.insert(0, f"Not checked, since {obstacle}.")
        merged = merged if findings else replace(merged, verdict="skipped")
    replayed = sum(each.replayed for _, each in seen)
    passed = [result for _, result in examined if result.defect is False]
    resolutions = [result.resolution for result in passed if result.resolution is not None]
    checked = [subject for _, result in examined for subject in result.checked] + ["step"] * bool(replayed)
    notes += _notes_of(examined, with_stand_ins=not findings)
    return replace(
        merged,
        notes=list(dict.fromkeys([_coverage(op, examined, replayed), *notes])),
        resolution=max(resolutions) if resolutions and merged.defect is False else None,
        device=next((result.device for _, result in examined), None),
        declared_at=op.site.line,
        seconds=round(sum(result.seconds for _, result in examined), 2),
        checked=list(dict.fromkeys(checked)),
        allowed=_distinct(allowed),
    )


def _as_shared_state(finding: Finding) -> Finding:
    """Returns the finding under that cause, if it is of a saved tensor that an unknown writer changed."""
    if finding.cause != "contract" or finding.rule:
        return finding
    return replace(
        finding,
        verdict="nondeterminism",
        cause="state",
        conditions=finding.conditions | {"advice": STATE_ADVICE},
    )


def _notes_of(examined: Sequence[tuple[Case, OpResult]], *, with_stand_ins: bool) -> list[str]:
    """Returns the checks' notes. Of those that differ only in their figures, the largest call's is kept."""
    by_size = sorted(examined, key=lambda entry: entry[0].size)
    notes = (note for case, result in by_size for note in (*case.notes * with_stand_ins, *result.notes))
    return list({re.sub(r"\b\d[\d.e-]*", "", note): note for note in notes}.values())


def _is_doubt(result: OpResult) -> bool:
    """Whether something disagreed or failed, as opposed to there being too much noise to tell."""
    return any("cannot be confirmed" not in finding.summary for finding in result.findings)


def _coverage(op: SeenOp, examined: Sequence[tuple[Case, OpResult]], replayed: int) -> str:
    text = f"First called at {op.site.line}{f' in module {op.site.module}' if op.site.module else ''}."
    if calls := "; ".join(dict.fromkeys(f"({case.call})" for case, _ in examined)):
        text += f" Checked alone on {calls}."
    return text + f" The gradient in the step was compared on {count(replayed, 'call')}." * bool(replayed)


def step_result(
    name: str, trainings: Sequence[Training], ops: Sequence[OpResult], notes: Sequence[str]
) -> OpResult:
    """Returns the result for all of the step that is no custom op, and for the script itself."""
    first, journals = trainings[0], [journal for training in trainings for journal in training.journals]
    findings = _merged((journal.rank, finding) for journal in journals for finding in journal.findings)
    findings = _only_the_source(findings, ops)
    if full_disk := next((training.full_disk for training in trainings if training.full_disk), None):
        summary = f"The scan is incomplete, since {full_disk}."
        found = finding_at(Site(), "inconclusive", None, summary, [], disk.ADVICE)
        findings.append(replace(found, conditions=found.conditions | {"disk_full": True}))
    elif first.failure:
        summary = f"The script failed after {count(first.steps, 'step')}. Its traceback is above."
        site, evidence = Site(step=first.steps + 1), [first.failure[:MESSAGE_LENGTH]]
        findings.append(finding_at(site, "error", "exception", summary, evidence, "Make the script run."))
    elif not findings and not any(journal.backwards for journal in journals):
        summary = "The script never called backward, so there was no training step to scan."
        advice = (
            "Give the script the arguments that make it train. For a script that calls gradcheck, use watch."
        )
        findings.append(finding_at(Site(), "inconclusive", None, summary, [], advice))
    elif failure := trainings[-1].failure:
        summary = (
            "The script failed when it was run uncompiled, so the ops that the compiler hides may be missing."
        )
        findings.append(finding_at(Site(), "inconclusive", None, summary, [failure[:MESSAGE_LENGTH]], ""))
    checked = list(dict.fromkeys(subject for journal in journals for subject in journal.checked))
    said = [*_extent(first, checked, ops), *notes, *(note for journal in journals for note in journal.notes)]
    said += [first.written, *first.cut_short]
    return replace(
        _result(name, findings),
        notes=list(dict.fromkeys(said)),
        checked=[WHOLE_STEP, *checked] if checked else [],
        device=next((journal.device for journal in journals), None),
    )


def _only_the_source(findings: list[Finding], ops: Sequence[OpResult]) -> list[Finding]:
    """Keeps the earliest NaN. Other ranks get it as their parameters' gradients, and know no source."""
    in_ops = [f for op in ops for f in op.findings if f.cause == "non-finite" and "advice" in f.conditions]
    sources = [*in_ops, *(finding for finding in findings if finding.cause == "non-finite")]
    first = min(sources, key=lambda found: ("vague" in found.conditions, found.step or 0), default=None)
    return [finding for finding in findings if finding.cause != "non-finite" or finding is first]


def _extent(training: Training, checked: Sequence[str], ops: Sequence[OpResult]) -> list[str]:
    journals = [journal for journal in training.journals if journal.backwards]
    if not journals:
        return []
    unit = "optimizer step" if journals[0].has_optimizer else "backward call"
    where = f" in each of {len(journals)} processes" * (len(journals) > 1)
    end = ", and then the script was stopped" * any(journal.stopped for journal in journals)
    found = {key for journal in training.journals for key in journal.ops}
    left = ", ".join(op.name for op in ops if op.verdict == "skipped")
    return [
        f"Watched {count(training.steps, unit)}{where}{end}. "
        f"Checked in the step: {', '.join(checked) or 'nothing'}.",
        f"Found {count(max(len(found), len(ops)), 'custom op')}{f'; not checked: {left}' * bool(left)}. "
        "The derivatives of torch's own ops are taken as right.",
    ]
