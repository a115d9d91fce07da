"""Merges what the ranks saw in the step, and what the checks found alone, into one result for each op."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from gradcheck_cli.checks.intent import if_intended, to_allow
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.catalog import entry_for, precedence
from gradcheck_cli.results.decision import decide, is_unearned
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.rounding.tolerances import NOISE_MARGIN
from gradcheck_cli.scan.journal import (
    STATE_ADVICE,
    STEP_GRADIENT,
    Journal,
    ScannedOp,
    SeenOp,
    allows,
    is_other_gradient,
    kind_of,
)

_ALONE = "the op outside the model"
_MOST_OF_A_KIND = 3  # lines at which one op has the same fault

Ranked = tuple[int | None, Finding]


def merged_across_ranks(found: Iterable[Ranked]) -> list[Finding]:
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


def ordered_result(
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
        if "in_step" in first.conditions:
            fix = Fix(" ".join(filter(None, [first.conditions["remedy"], _if_intended(first, op)])))
    return OpResult(name, "pass", None, False, findings, fix=fix, allowed=allowed)


def _if_intended(found: Finding, op: str | None) -> str | None:
    if name := op or _common_path(found.conditions.get("names", [])):
        return if_intended(OpPlan(name, OpSource(), way_in="scan"), found)
    return found.rule and f"If it is on purpose, {to_allow('scan', found.rule)}."


def _common_path(names: Sequence[str]) -> str:
    """Returns the module that holds all these parameters."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def steps_in_words(numbers: Collection[int]) -> str:
    return f"{'steps' if len(numbers) > 1 else 'step'} {listed([str(each) for each in sorted(numbers)])}"


def _placed(finding: Finding, case: ScannedOp, op: SeenOp) -> Finding:
    """Returns a finding of the checks, with the model's call that it was made on."""
    site, own_line = case.site, finding.location or finding.code_at or op.defined_at
    evidence = [
        *finding.evidence,
        f"This was measured on the model's call {op.name}({case.call}), run by itself.",
        *case.notes,
    ]
    evidence += [f"The model's line calls library code at {site.library_line}."] if site.library_line else []
    placed = replace(
        finding, location=site.line or own_line, code_at=own_line, module=site.module, step=site.step
    )
    return replace(placed, evidence=evidence, seed=None, check=None)


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    kinds: dict[object, Finding] = {}
    for finding in findings:
        kinds.setdefault((finding.verdict, finding.cause, finding.rule, finding.mode, finding.input), finding)
    return list(kinds.values())


def _is_wrong_value(found: Finding) -> bool:
    return (found.verdict, found.cause, found.mode) == ("wrong-gradient", "value", None)


def _is_right_in_context(found: Finding, case: ScannedOp, seen: Sequence[SeenOp]) -> bool:
    """Whether the replay of that step confirmed the op well enough to have shown this error."""
    resolutions = [each.confirmed.get(case.site.step or 0) for each in seen]
    if not _is_wrong_value(found) or not found.size or not all(each.is_confirmed for each in seen):
        return False
    error = (found.size.error or 0.0) * (found.size.extent or 0.0)
    return all(each is not None and error > NOISE_MARGIN * each for each in resolutions)


def _alone(
    seen: Sequence[SeenOp], examined: Sequence[tuple[ScannedOp, OpResult]], allow: Sequence[str]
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
                notes.append(f"{op.name}({case.call}) was inconclusive by itself: {found.summary}")
            elif _is_right_in_context(found, case, seen):
                notes.append(f"It is right as this model uses it, but not by itself: {found.summary}")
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
    harm = replayed[0].conditions.get("harm", []) if replayed else []
    alone = [
        replace(f, evidence=[*f.evidence[:1], *harm, *f.evidence[1:]]) if _is_wrong_value(f) else f
        for f in alone
    ]
    is_explained = any(found.defect and found.rule not in IN_PLACE for found in alone)
    return [*watched, *alone, *([] if is_explained else replayed)]


def _unexamined(seen: Sequence[SeenOp], journals: Sequence[Journal]) -> Obligation:
    """Returns what becomes of an op that the checks never had."""
    obstacles = (each.needs_its_step or each.obstacle for each in seen)
    why = next(filter(None, obstacles), "the script ended first")
    if any(each.confirmed and not (each.is_confirmed or each.findings) for each in seen):
        return Obligation("its gradient", Status.FAILED, f"the step could not confirm it, and {why}")
    if any(journal.proven_steps for journal in journals) or not any(each.has_backward for each in seen):
        return Obligation(_ALONE, Status.NOT_APPLICABLE, why)
    owed = (each for journal in journals for each in journal.obligations if each.what == STEP_GRADIENT)
    return Obligation(_ALONE, next((each.status for each in owed), Status.FAILED), why)


def op_result(
    key: str,
    journals: Sequence[Journal],
    cases: Sequence[tuple[ScannedOp, OpResult | None]],
    allow: Sequence[str],
) -> OpResult:
    """Returns the result for one custom op, from each rank's view of it and from the checks'."""
    journals = [journal for journal in journals if key in journal.ops]
    seen = [journal.ops[key] for journal in journals]
    op, examined = seen[0], [(case, result) for case, result in cases if result]
    in_step = merged_across_ranks(
        (journal.rank, found) for journal in journals for found in journal.ops[key].findings
    )
    in_step = [replace(found, code_at=op.defined_at) for found in in_step]
    alone, settled = _alone(seen, examined, allow)
    fixes = [(result.findings[0], result.fix) for _, result in examined if result.findings]
    merged = ordered_result(op.name, _joined(in_step, alone), allow, op.name, fixes)
    obligations = [] if cases else [_unexamined(seen, journals)]
    if cases and not examined:
        why = "the script or the scan ended before those checks did"
        obligations.append(Obligation(_ALONE, Status.FAILED, why))
    notes = [f"In place: the {what}." for each in seen for what in each.in_place]
    if notes and not in_step:
        notes.append("Working in place does no harm in this model.")
    notes += [*settled, *_notes_of(examined, with_stand_ins=not merged.findings)]
    is_in_step = any(each.replayed or each.confirmed for each in seen) or (
        not cases and any(j.proven_steps for j in journals) and op.has_backward
    )
    checked = [subject for _, result in examined for subject in result.checked]
    checked += ["step"] if is_in_step else []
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
    conditions = finding.conditions | {"remedy": STATE_ADVICE}
    return replace(finding, verdict="nondeterminism", cause="state", conditions=conditions)


def _notes_of(examined: Sequence[tuple[ScannedOp, OpResult]], *, with_stand_ins: bool) -> list[str]:
    """Returns the checks' notes. Of those that differ only in their figures, the largest call's is kept."""
    by_size = sorted(examined, key=lambda entry: entry[0].size)
    notes = (
        note for case, result in by_size for note in (*(case.notes if with_stand_ins else ()), *result.notes)
    )
    return list({re.sub(r"\b\d[\d.e-]*", "", note): note for note in notes}.values())


def _coverage(seen: Sequence[SeenOp], examined: Sequence[tuple[ScannedOp, OpResult]]) -> str:
    site = seen[0].site
    sentences = [f"First called at {site.line}{f' in module {site.module}' if site.module else ''}."]
    if calls := "; ".join(dict.fromkeys(f"({case.call})" for case, _ in examined)):
        sentences.append(f"Checked by itself on {calls}.")
    if all(each.is_confirmed for each in seen):
        sentences.append(f"Every call was confirmed in {steps_in_words(seen[0].confirmed)}.")
    return " ".join(sentences)
