"""The result that is named after the script: for the step as a whole, and for how the script ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.capture.calls import MESSAGE_LENGTH
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import WHOLE_STEP, Finding, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import count
from gradcheck_cli.scan.journal import STEP_GRADIENT, Journal, Label, Site, finding_at, is_other_gradient
from gradcheck_cli.scan.results import merged_across_ranks, ordered_result, steps_in_words
from gradcheck_cli.scan.training import Training
from gradcheck_cli.system import disk

_INCONCLUSIVE: Label = "inconclusive", None


def _why_it_ended(training: Training, hints: Sequence[str], *, has_findings: bool) -> Finding | None:
    journals = training.journals
    if training.full_disk:
        summary = f"The scan is incomplete, since {training.full_disk}."
        found = finding_at(Site(), _INCONCLUSIVE, summary, [], disk.ADVICE, "disk")
        return replace(found, conditions=found.conditions | {"disk_full": True})
    if training.failure and not any(journal.phase == "replaying" for journal in journals):
        summary = f"The script failed after {count(training.steps, 'step')}. Its traceback is above."
        site, evidence = Site(step=training.steps + 1), [training.failure[:MESSAGE_LENGTH]]
        failed = finding_at(
            site, ("error", "exception"), summary, evidence, "Fix the script, and scan it again.", "script"
        )
        return next((journal.died_of for journal in journals if journal.died_of), failed)
    if not has_findings and not any(journal.backwards for journal in journals):
        summary = "The script never called backward, so there was no training step to scan."
        advice = (
            "Give the script the arguments that make it train. For a script that calls gradcheck, use watch."
        )
        return finding_at(Site(), _INCONCLUSIVE, summary, [], " ".join([advice, *hints]), "backward")
    return None


def step_result(
    name: str, training: Training, ops: Sequence[OpResult], allow: Sequence[str], hints: Sequence[str] = ()
) -> OpResult:
    """Returns the result for the step as a whole, and for the script itself."""
    journals = training.journals
    findings = merged_across_ranks(
        (journal.rank, finding) for journal in journals for finding in journal.findings
    )
    findings = _only_the_source(findings, ops)
    if any(op.defect and op.verdict in ("memory", "nondeterminism") for op in ops):  # so no replay can agree
        findings = [found for found in findings if "in_replay" not in found.conditions]
    findings += filter(None, [_why_it_ended(training, hints, has_findings=bool(findings))])
    checked = list(dict.fromkeys(subject for journal in journals for subject in journal.checked))
    said = [
        *_extent(training),
        *hints,
        *(note for journal in journals for note in journal.notes),
    ]
    result = replace(
        ordered_result(name, findings, allow),
        notes=list(dict.fromkeys([*said, training.written, *training.cut_short])),
        checked=[WHOLE_STEP, *checked] if checked else [],
        device=next((journal.device for journal in journals), None),
    )
    result = decide(result, _owed(journals, ops))
    resolutions = [journal.resolution for journal in journals if journal.resolution is not None]
    is_confirmed = result.defect is False and not any(op.defect for op in ops)
    return replace(result, resolution=max(resolutions) if resolutions and is_confirmed else None)


def _owed(journals: Sequence[Journal], ops: Sequence[OpResult]) -> Iterator[Obligation]:
    for journal in (each for each in journals if each.backwards):
        yield from journal.obligations
        if not journal.proven_steps and all(each.what != STEP_GRADIENT for each in journal.obligations):
            yield Obligation(STEP_GRADIENT, Status.FAILED, "the script ended before its replay")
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


def _extent(training: Training) -> list[str]:
    journals = [journal for journal in training.journals if journal.backwards]
    if not journals:
        return []
    unit = "optimizer step" if journals[0].has_optimizer else "backward call"
    where = f" in each of {len(journals)} processes" if journals[1:] else ""
    ops = {key for journal in training.journals for key in journal.ops}
    said = [f"Watched {count(training.steps, unit)}{where}, and found {count(len(ops), 'custom op')}."]
    if any(journal.stopped for journal in journals):
        said[0] += " The script was then stopped."
    if proven := journals[0].proven_steps:
        said.append(f"Compared the gradient of {steps_in_words(proven)} with finite differences of the loss.")
    return said
