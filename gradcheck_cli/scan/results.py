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
    alone: Sequence[OpResult] = (),
) -> OpResult:
    """Returns the findings in order, with the first one's fix, which the checks may have given `alone`."""
    allowed = [found for found in findings if allows(allow, found, op)]
    findings = [found for found in findings if found not in allowed]
    if op and any(found.defect for found in findings):
        findings = [found for found in findings if found.defect is not False]
    findings.sort(key=lambda found: precedence(found.verdict, found.cause))
    fix = None
    if findings and "in_step" in (first := findings[0]).conditions:
        fix = Fix(" ".join(filter(None, [first.conditions["remedy"], _if_intended(first, op)])))
    elif findings:
        offered = (each.fix for each in alone if (each.verdict, each.cause) == (first.verdict, first.cause))
        fix = next(offered, None) or Fix(entry_for(first.verdict, first.cause).remedy)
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


class OpEvidence:
    """Each rank's view of one op in the step, and what the checks found on its cases alone."""

    def __init__(
        self,
        key: str,
        journals: Sequence[Journal],
        cases: Sequence[tuple[ScannedOp, OpResult | None]],
        allow: Sequence[str],
    ) -> None:
        """A case has no result if its checks did not finish."""
        self._journals = [journal for journal in journals if key in journal.ops]
        self._seen = [journal.ops[key] for journal in self._journals]
        self._op, self._allow, self._has_cases = self._seen[0], allow, bool(cases)
        self._examined = [(case, result) for case, result in cases if result]
        self._is_confirmed = all(each.is_confirmed for each in self._seen)
        self._has_proven_step = any(journal.proven_steps for journal in self._journals)
        ranked = ((journal.rank, found) for journal in self._journals for found in journal.ops[key].findings)
        self._in_step = [replace(found, code_at=self._op.defined_at) for found in merged_across_ranks(ranked)]

    def result(self) -> OpResult:
        op, results = self._op, [result for _, result in self._examined]
        alone, settled = self._found_alone()
        merged = ordered_result(op.name, _joined(self._in_step, alone), self._allow, op.name, results)
        checked = [subject for result in results for subject in result.checked]
        is_in_proof = self._has_proven_step and op.has_backward and not self._has_cases
        if is_in_proof or any(each.replayed or each.confirmed for each in self._seen):
            checked.append("step")
        owed = [] if results else [self._unexamined()]
        is_left_out = not (results or checked or merged.findings or owed[0].status.forbids_pass)
        merged = replace(
            merged,
            verdict="skipped" if is_left_out else "pass",
            notes=list(dict.fromkeys(self._notes(settled, with_stand_ins=not merged.findings))),
            device=next((result.device for result in results), None),
            declared_at=op.site.line,
            seconds=round(sum(result.seconds for result in results), 2),
            checked=list(dict.fromkeys(checked)),
            unchecked=[each for result in results for each in result.unchecked],
        )
        merged = decide(merged, owed)
        return replace(merged, resolution=self._resolution() if merged.defect is False else None)

    def _found_alone(self) -> tuple[list[Finding], list[str]]:
        """Returns the checks' findings that stand, and notes on those that other evidence settles."""
        name, notes, kinds = self._op.name, [], dict[object, Finding]()
        is_vouched_for = self._is_confirmed or any(result.defect is False for _, result in self._examined)
        has_surrogate = any(each.has_surrogate for each in self._seen)
        for case, result in self._examined:
            # The checks also allow work in place, whose harm in this graph is judged in the step.
            for found in (*result.findings, *(f for f in result.allowed if allows(self._allow, f, name))):
                if has_surrogate and is_other_gradient(found) and not found.rule:
                    found = replace(found, rule="surrogate")
                if is_vouched_for and "too_noisy" in found.conditions:
                    notes.append(f"{name}({case.call}) was inconclusive by itself: {found.summary}")
                elif self._is_right_in_context(found, case):
                    notes.append(f"It is right as this model uses it, but not by itself: {found.summary}")
                elif not is_unearned(found):
                    kind = found.verdict, found.cause, found.rule, found.mode, found.input
                    kinds.setdefault(kind, _placed(found, case, self._op))
        return list(kinds.values()), notes

    def _is_right_in_context(self, found: Finding, case: ScannedOp) -> bool:
        """Whether the replay of that step confirmed the op well enough to have shown this error."""
        if not (self._is_confirmed and _is_wrong_value(found) and found.size):
            return False
        error = (found.size.error or 0.0) * (found.size.extent or 0.0)
        resolutions = [each.confirmed.get(case.site.step or 0) for each in self._seen]
        return all(each is not None and error > NOISE_MARGIN * each for each in resolutions)

    def _unexamined(self) -> Obligation:
        """Returns what becomes of an op for which the checks gave no result."""
        if self._has_cases:
            return Obligation(_ALONE, Status.FAILED, "the script or the scan ended before those checks did")
        obstacles = (each.needs_its_step or each.obstacle for each in self._seen)
        why = next(filter(None, obstacles), "the script ended first")
        if any(each.confirmed and not (each.is_confirmed or each.findings) for each in self._seen):
            return Obligation("its gradient", Status.FAILED, f"the step could not confirm it, and {why}")
        if self._has_proven_step or not any(each.has_backward for each in self._seen):
            return Obligation(_ALONE, Status.NOT_APPLICABLE, why)
        owed = (each for journal in self._journals for each in journal.obligations)
        return Obligation(
            _ALONE, next((e.status for e in owed if e.what == STEP_GRADIENT), Status.FAILED), why
        )

    def _resolution(self) -> float | None:
        """Returns the smallest error that the checks would have found, or without them the step."""
        alone = [r.resolution for _, r in self._examined if r.defect is False and r.resolution is not None]
        known = alone or [each for one in self._seen for each in one.confirmed.values() if each is not None]
        return min(max(known), 1.0) if known else None

    def _notes(self, settled: list[str], *, with_stand_ins: bool) -> list[str]:
        site = self._op.site
        coverage = f"First called at {site.line}{f' in module {site.module}' if site.module else ''}."
        if calls := "; ".join(dict.fromkeys(f"({case.call})" for case, _ in self._examined)):
            coverage += f" Checked by itself on {calls}."
        if self._is_confirmed:
            coverage += f" Every call was confirmed in {steps_in_words(self._op.confirmed)}."
        in_place = [f"In place: the {what}." for each in self._seen for what in each.in_place]
        if in_place and not self._in_step:
            in_place.append("Working in place does no harm in this model.")
        # Of the checks' notes that differ only in their figures, the largest call's is kept.
        by_wording = {
            re.sub(r"\b\d[\d.e-]*", "", note): note
            for case, result in sorted(self._examined, key=lambda entry: entry[0].size)
            for note in (*(case.notes if with_stand_ins else ()), *result.notes)
        }
        return [coverage, *in_place, *settled, *by_wording.values()]


def _placed(found: Finding, case: ScannedOp, op: SeenOp) -> Finding:
    """Returns a finding of the checks, with the model's call that it was made on."""
    site, own_line = case.site, found.location or found.code_at or op.defined_at
    said = [f"This was measured on the model's call {op.name}({case.call}), run by itself.", *case.notes]
    said += [f"The model's line calls library code at {site.library_line}."] if site.library_line else []
    found = replace(found, location=site.line or own_line, module=site.module, step=site.step)
    return replace(found, evidence=[*found.evidence, *said], code_at=own_line, seed=None, check=None)


def _is_wrong_value(found: Finding) -> bool:
    return (found.verdict, found.cause, found.mode) == ("wrong-gradient", "value", None)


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
    for found in filter(_is_wrong_value, alone if replayed else ()):
        found.evidence[1:1] = replayed[0].conditions.get("harm", [])
    is_explained = any(found.defect and found.rule not in IN_PLACE for found in alone)
    return [*watched, *alone, *([] if is_explained else replayed)]


def _as_shared_state(finding: Finding) -> Finding:
    """Returns the finding under that cause, if it is of a saved tensor that an unknown writer changed."""
    if finding.cause != "contract" or finding.rule:
        return finding
    conditions = finding.conditions | {"remedy": STATE_ADVICE}
    return replace(finding, verdict="nondeterminism", cause="state", conditions=conditions)
