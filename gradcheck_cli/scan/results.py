"""Merges what the ranks saw in the step, and what the checks found alone, into one result for each op."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from gradcheck_cli import disk
from gradcheck_cli.capture.calls import MESSAGE_LENGTH
from gradcheck_cli.catalog import entry_for, precedence
from gradcheck_cli.checks.intent import if_intended, to_allow
from gradcheck_cli.decision import decide, is_unearned
from gradcheck_cli.model import WHOLE_STEP, Finding, Fix, Obligation, OpResult, Status
from gradcheck_cli.options import IN_PLACE
from gradcheck_cli.phrases import count, listed
from gradcheck_cli.plan import OpPlan, OpSource
from gradcheck_cli.scan.journal import (
    STATE_ADVICE,
    STEP_GRADIENT,
    Case,
    Journal,
    SeenOp,
    Site,
    allows,
    finding_at,
    is_other_gradient,
    kind_of,
)
from gradcheck_cli.scan.training import Training
from gradcheck_cli.tolerances import FEW

_MOST_OF_A_KIND = 3  # lines at which one op has the same fault
_ALONE = "the op alone"

Ranked = tuple[int | None, Finding]


def _merged(found: Iterable[Ranked]) -> list[Finding]:
    """Returns one of each finding, the earliest, with the ranks that have it."""
    alike: dict[object, list[Ranked]] = {}
    for rank, finding in sorted(found, key=lambda entry: entry[1].step or 0):
        alike.setdefault(kind_of(finding), []).append((rank, finding))
    merged = []
    for entries in alike.values():
        first, ranks = entries[0][1], sorted({rank for rank, _ in entries if rank is not None})
        said = [f"Seen on {'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks))}."] if ranks else []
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


def _result(
    name: str,
    findings: list[Finding],
    allow: Sequence[str],
    op: str | None = None,
    fixes: Sequence[tuple[Finding, Fix | None]] = (),
) -> OpResult:
    """Returns the findings in order, with the first one's fix. `decide` gives it its verdict."""
    allowed = [found for found in findings if allows(allow, found, op)]
    findings = [found for found in findings if found not in allowed]
    if any(found.defect for found in findings):
        findings = [found for found in findings if found.defect is not False or not op]
    findings.sort(key=lambda found: precedence(found.verdict, found.cause))
    fix = None
    for first in findings[:1]:
        offered = (
            fix for found, fix in fixes if (found.verdict, found.cause) == (first.verdict, first.cause)
        )
        fix = next(offered, None) or Fix(entry_for(first.verdict, first.cause).remedy)
        if advice := first.conditions.get("advice"):
            fix = Fix(" ".join(filter(None, [advice, _if_intended(first, op)])))
    return OpResult(name, "pass", None, False, findings, fix=fix, allowed=allowed)


def _if_intended(found: Finding, op: str | None) -> str | None:
    if name := op or _common_path(found.conditions.get("names", [])):
        return if_intended(OpPlan(name, OpSource(), way_in="scan"), found)
    return found.rule and f"If it is on purpose, {to_allow('scan', found.rule)}."


def _common_path(names: Sequence[str]) -> str:
    """Returns the module that holds all these parameters."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _is_wrong_value(found: Finding) -> bool:
    return (found.verdict, found.cause, found.mode) == ("wrong-gradient", "value", None)


def _is_right_in_context(found: Finding, case: Case, seen: Sequence[SeenOp]) -> bool:
    """Whether the replay of that step confirmed the op well enough to have shown this error."""
    resolutions = [each.confirmed.get(case.site.step or 0) for each in seen]
    if not _is_wrong_value(found) or not found.size or not all(each.is_confirmed for each in seen):
        return False
    error = (found.size.error or 0.0) * (found.size.extent or 0.0)
    return all(each is not None and error > FEW * each for each in resolutions)


def _alone(
    seen: Sequence[SeenOp], examined: Sequence[tuple[Case, OpResult]], allow: Sequence[str]
) -> tuple[list[Finding], list[str]]:
    """Returns the checks' findings that stand, and notes on those that the step or another call settles."""
    op, findings, notes = seen[0], [], []
    is_vouched_for = all(each.is_confirmed for each in seen) or any(r.defect is False for _, r in examined)
    for case, result in examined:
        # Whether work in place harms this graph is judged in the step.
        for found in (*result.findings, *(each for each in result.allowed if allows(allow, each, op.name))):
            if is_other_gradient(found) and not found.rule and any(each.has_surrogate for each in seen):
                found = replace(found, rule="surrogate")
            if is_vouched_for and "too_noisy" in found.conditions:
                notes.append(f"{op.name}({case.call}) was inconclusive alone: {found.summary}")
            elif _is_right_in_context(found, case, seen):
                notes.append(f"It is right in this step, and wrong alone: {found.summary}")
            elif not is_unearned(found):
                findings.append(_placed(found, case, op))
    return _distinct(findings), notes


def _joined(in_step: list[Finding], alone: list[Finding]) -> list[Finding]:
    """Returns one finding where the step and the checks show the same fault."""
    replayed = [found for found in in_step if "in_replay" in found.conditions]
    watched = [found for found in in_step if found not in replayed]
    if any(found.cause == "state" for found in alone):
        watched = list(map(_as_shared_state, watched))
    # A watch shows where the harm is done, so its finding stands for the same one made alone.
    shown = {(found.verdict, found.cause) for found in watched}
    alone = [found for found in alone if (found.verdict, found.cause) not in shown]
    # The checks name the input, and the replay the parameter that is harmed.
    for first in replayed[:1]:
        alone = [
            replace(found, evidence=[*found.evidence, *first.conditions["harm"]])
            if _is_wrong_value(found)
            else found
            for found in alone
        ]
    is_explained = any(found.defect and found.rule not in IN_PLACE for found in alone)
    return [*watched, *alone, *([] if is_explained else replayed)]


def _unexamined(seen: Sequence[SeenOp], journals: Sequence[Journal]) -> Obligation:
    """Returns what becomes of an op that the checks never had."""
    why = next((each.obstacle for each in seen if each.obstacle), "the script ended first")
    if any(journal.proven_steps for journal in journals) or not any(each.has_backward for each in seen):
        return Obligation(_ALONE, Status.NOT_APPLICABLE, why)
    owed = (each for journal in journals for each in journal.obligations if each.what == STEP_GRADIENT)
    return Obligation(_ALONE, next((each.status for each in owed), Status.FAILED), why)


def op_result(
    key: str, journals: Sequence[Journal], cases: Sequence[tuple[Case, OpResult | None]], allow: Sequence[str]
) -> OpResult:
    """Returns the result for one custom op, from each rank's view of it and from the checks'."""
    journals = [journal for journal in journals if key in journal.ops]
    seen = [journal.ops[key] for journal in journals]
    op, examined = seen[0], [(case, result) for case, result in cases if result]
    in_step = _merged((journal.rank, found) for journal in journals for found in journal.ops[key].findings)
    if op.defined_at:
        in_step = [replace(f, evidence=[*f.evidence, f"The op is at {op.defined_at}."]) for f in in_step]
    alone, settled = _alone(seen, examined, allow)
    fixes = [(result.findings[0], result.fix) for _, result in examined if result.findings]
    merged = _result(op.name, _joined(in_step, alone), allow, op.name, fixes)
    obligations = [] if cases else [_unexamined(seen, journals)]
    if cases and not examined:
        why = "the script's process ended first, and no worker can load it"
        obligations.append(Obligation(_ALONE, Status.FAILED, why))
    notes = [note for each in seen for note in each.notes]
    if any(each.works_in_place for each in seen) and not in_step:
        notes.append("That work in place harms nothing in this graph.")
    notes += [*settled, *_notes_of(examined, with_stand_ins=not merged.findings)]
    is_in_step = any(each.replayed or each.confirmed for each in seen) or (
        not cases and any(j.proven_steps for j in journals) and op.has_backward
    )
    checked = [subject for _, result in examined for subject in result.checked] + (
        ["step"] if is_in_step else []
    )
    resolutions = [r.resolution for _, r in examined if r.defect is False and r.resolution is not None]
    resolutions = resolutions or [each for one in seen for each in one.confirmed.values() if each is not None]
    is_left_out = not (cases or checked or merged.findings or any(o.status.forbids_pass for o in obligations))
    merged = replace(
        merged,
        verdict="skipped" if is_left_out else "pass",
        notes=list(dict.fromkeys([_coverage(seen, examined), *notes])),
        device=next((result.device for _, result in examined), None),
        declared_at=op.site.line,
        seconds=round(sum(result.seconds for _, result in examined), 2),
        checked=list(dict.fromkeys(checked)),
        unchecked=[each for _, result in examined for each in result.unchecked],
    )
    merged = decide(merged, obligations)
    return replace(
        merged, resolution=min(max(resolutions), 1.0) if resolutions and merged.defect is False else None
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
    notes = (
        note for case, result in by_size for note in (*(case.notes if with_stand_ins else ()), *result.notes)
    )
    return list({re.sub(r"\b\d[\d.e-]*", "", note): note for note in notes}.values())


def _coverage(seen: Sequence[SeenOp], examined: Sequence[tuple[Case, OpResult]]) -> str:
    site = seen[0].site
    sentences = [f"First called at {site.line}{f' in module {site.module}' if site.module else ''}."]
    if calls := "; ".join(dict.fromkeys(f"({case.call})" for case, _ in examined)):
        sentences.append(f"Checked alone on {calls}.")
    if all(each.is_confirmed for each in seen):
        sentences.append(f"Every call was confirmed in {_steps(seen[0].confirmed)}.")
    return " ".join(sentences)


def _steps(numbers: Collection[int]) -> str:
    return f"{'steps' if len(numbers) > 1 else 'step'} {listed([str(each) for each in sorted(numbers)])}"


def _why_it_ended(training: Training, hints: Sequence[str], *, has_findings: bool) -> Finding | None:
    journals = training.journals
    if training.full_disk:
        summary = f"The scan is incomplete, since {training.full_disk}."
        found = finding_at(Site(), "inconclusive", None, summary, [], disk.ADVICE, subject="disk")
        return replace(found, conditions=found.conditions | {"disk_full": True})
    if training.failure and not any(journal.phase == "replaying" for journal in journals):
        summary = f"The script failed after {count(training.steps, 'step')}. Its traceback is above."
        site, evidence = Site(step=training.steps + 1), [training.failure[:MESSAGE_LENGTH]]
        failed = finding_at(site, "error", "exception", summary, evidence, "Make the script run.")
        return next((journal.died_of for journal in journals if journal.died_of), failed)
    if not has_findings and not any(journal.backwards for journal in journals):
        summary = "The script never called backward, so there was no training step to scan."
        advice = (
            "Give the script the arguments that make it train. For a script that calls gradcheck, use watch."
        )
        return finding_at(
            Site(), "inconclusive", None, summary, [], " ".join([advice, *hints]), subject="backward"
        )
    return None


def step_result(
    name: str, training: Training, ops: Sequence[OpResult], allow: Sequence[str], hints: Sequence[str] = ()
) -> OpResult:
    """Returns the result for the step as a whole, and for the script itself."""
    journals = training.journals
    findings = _merged((journal.rank, finding) for journal in journals for finding in journal.findings)
    findings = _only_the_source(findings, ops)
    if any(op.defect and op.verdict in ("memory", "nondeterminism") for op in ops):  # so no replay can agree
        findings = [found for found in findings if "in_replay" not in found.conditions]
    findings += filter(None, [_why_it_ended(training, hints, has_findings=bool(findings))])
    checked = list(dict.fromkeys(subject for journal in journals for subject in journal.checked))
    said = [
        *_extent(training, checked, ops),
        *hints,
        *(note for journal in journals for note in journal.notes),
    ]
    result = replace(
        _result(name, findings, allow),
        notes=list(dict.fromkeys([*said, training.written, *training.cut_short])),
        checked=[WHOLE_STEP, *checked] if checked else [],
        device=next((journal.device for journal in journals), None),
    )
    result = decide(result, _owed(journals, ops))
    resolutions = [journal.resolution for journal in journals if journal.resolution is not None]
    is_confirmed = result.defect is False and not any(op.defect for op in ops)
    return replace(result, resolution=max(resolutions) if resolutions and is_confirmed else None)


def _owed(journals: Sequence[Journal], ops: Sequence[OpResult]) -> Iterator[Obligation]:
    names = {op.name.replace("::", "_") for op in ops}
    for journal in (each for each in journals if each.backwards):
        yield from journal.obligations
        owed = [each.status for each in journal.obligations if each.what == STEP_GRADIENT]
        if not journal.proven_steps and not owed:
            yield Obligation(STEP_GRADIENT, Status.FAILED, "the script ended before its replay")
        status = Status.NOT_APPLICABLE if journal.proven_steps else next(iter(owed), Status.FAILED)
        for name in (each for each in journal.hidden if each not in names):
            yield Obligation(f"{name} alone", status, "torch.compile hides its calls")
    for op in ops:
        if any(map(is_other_gradient, op.allowed)):
            yield Obligation(
                f"the gradients that pass through {op.name}", Status.ALLOWED, "they are intended"
            )


def _only_the_source(findings: list[Finding], ops: Sequence[OpResult]) -> list[Finding]:
    """Keeps the earliest NaN. Other ranks get it as their parameters' gradients, and know no source."""
    in_ops = [f for op in ops for f in op.findings if f.cause == "non-finite" and "in_step" in f.conditions]
    sources = [*in_ops, *(finding for finding in findings if finding.cause == "non-finite")]
    first = min(sources, key=lambda found: ("vague" in found.conditions, found.step or 0), default=None)
    return [finding for finding in findings if finding.cause != "non-finite" or finding is first]


def _extent(training: Training, checked: Sequence[str], ops: Sequence[OpResult]) -> list[str]:
    journals = [journal for journal in training.journals if journal.backwards]
    if not journals:
        return []
    unit = "optimizer step" if journals[0].has_optimizer else "backward call"
    where = f" in each of {len(journals)} processes" if journals[1:] else ""
    end = ", and then the script was stopped" if any(journal.stopped for journal in journals) else ""
    sentences = [
        f"Watched {count(training.steps, unit)}{where}{end}. "
        f"Checked in the step: {', '.join(checked) or 'nothing'}.",
        f"Found {count(len(ops), 'custom op')}.",
    ]
    if proven := journals[0].proven_steps:
        sentences[1] += f" Replayed {_steps(proven)}, to compare the gradient with the slope of the losses."
    return sentences
