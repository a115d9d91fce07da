"""What every format says of one op, and in which order: the claim, the place, what to do, the evidence.

The rows hold users' text raw, since each format escapes it in its own way.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.report import wording
from gradcheck_cli.results.gate import expect_met
from gradcheck_cli.results.model import NOT_TRIED, WHOLE_STEP, Finding, Fix, OpResult, label
from gradcheck_cli.results.phrases import at_most, count, listed, number, percent

_BRIEF = 3  # entries of any list that show without --verbose
# What these checks look at, for a reader who does not know their names.
_CHECKS = {
    "memory": "memory safety",
    "contract": "other grad_outputs and layouts",
    "gradient": "the gradient's values",
    "reference": "the comparison with the reference",
}


@dataclass(frozen=True)
class Row:
    heading: str
    entries: list[str]
    is_code: bool = False  # it is there to be pasted, so it is never wrapped


def rows(op: OpResult, *, verbose: bool) -> list[Row]:
    """Returns what follows the op's title and the claim of its first finding.

    Without `verbose`, each further finding gets one entry. With it, the caller adds their `finding_rows`.
    """
    most = None if verbose else _BRIEF
    first = next(iter(op.findings), None)
    seen_in = circumstances(first) if first else ""
    # What stopped a check, such as a compiler's message, is of no use in part. Nor is a crash's trace.
    most_evidence = None if op.defect is None or op.verdict == "memory" else most
    return _filled(
        Row("Where", [place(first)] if first else []),
        *(_fix(op.fix) if op.fix else ()),
        Row("Evidence", first.evidence[:most_evidence] if first else []),
        Row("Seen in" if seen_in else "Trials", ["; ".join(filter(None, (seen_in, _trials(op))))]),
        *(_details(first) if first and verbose else ()),
        Row("Also", [] if verbose else at_most([_in_brief(found, first) for found in op.findings[1:]], most)),
        Row("Allowed", at_most([_in_brief(found, first) for found in op.allowed], most)),
        Row("Unchecked", at_most(_unchecked(op, most), most_evidence)),
        Row("Test", [_test(op, verbose), _test_misses(op)]),
        Row("Note", _notes(op, verbose)),
        *(_reach(op) if verbose else ()),
        Row("Expected", [_expectation(op, verbose)]),
        Row("Reproduce", [op.reproduce] if first or verbose else [], is_code=True),
    )


def finding_rows(finding: Finding) -> list[Row]:
    """Returns all that there is to say of one finding, after its claim."""
    return _filled(
        Row("Where", [place(finding)]),
        Row("Evidence", finding.evidence),
        Row("Seen in", [circumstances(finding)]),
        *_details(finding),
    )


def _filled(*candidates: Row) -> list[Row]:
    trimmed = (Row(row.heading, list(filter(None, row.entries)), row.is_code) for row in candidates)
    return [row for row in trimmed if row.entries]


def line_at_fault(finding: Finding) -> str | None:
    return finding.code_at or finding.location


def place(finding: Finding) -> str:
    """Returns the line to look at. In a scan, the model's call of it follows."""
    line = line_at_fault(finding)
    parts = (
        line,
        None if finding.location or not line else "where the op is defined",
        None if finding.location in (None, line) else f"called at {finding.location}",
        finding.module and f"in module {finding.module}",
    )
    return ", ".join(filter(None, parts))


def circumstances(finding: Finding) -> str:
    """Returns when the finding showed, such as "float32, seed 3, cols=33 (fails from cols=33)"."""
    boundary = f"({'; '.join(finding.boundary)})" if finding.boundary else ""
    parts = (
        finding.dtype,
        finding.mode and f"mode {finding.mode}",
        None if finding.step is None else f"step {finding.step}",
        None if finding.seed is None else f"seed {finding.seed}",
        f"{wording.params(finding.params)} {boundary}".strip(),
    )
    return ", ".join(filter(None, parts))


def _trials(op: OpResult) -> str:
    """Returns how the user's own check fares. For an op that passes it, the title says enough."""
    ran = [trial for trial in op.trials if trial.outcome not in NOT_TRIED]
    failed = [trial for trial in ran if trial.outcome != "pass"]
    names = dict.fromkeys(trial.check for trial in failed or ran)
    checks, ran = " and ".join(names), [trial for trial in ran if trial.check in names]
    if failed and checks == "reference":
        return f"{len(failed):,} of {count(len(ran), 'comparison')} with the reference failed"
    if failed:
        return f"{len(failed):,} of {len(ran):,} {checks} trials failed" if ran[1:] else f"{checks} failed"
    # The trials run in eager mode, on the inputs as given.
    is_in_reach = not any(found.mode or CASE in found.params for found in op.findings[:1])
    if op.defect and is_in_reach and ran and "reference" not in checks:
        return f"torch's {checks} passes, and so misses this defect"
    cut = sum(trial.outcome == "not-run" for trial in op.trials)
    return f"{cut:,} of {len(op.trials):,} trials were not run" if cut else ""


def _details(finding: Finding) -> Iterator[Row]:
    if finding.input is not None or finding.input_index is not None:
        parts = (
            f"{finding.input or 'input'}{finding.element or ''}",
            None if finding.input_index is None else f"argument {finding.input_index}",
            None if finding.output is None else f"output element {finding.output}",
        )
        yield Row("Input", [", ".join(filter(None, parts))])
    yield Row("Rule", [finding.rule or ""])


def _fix(fix: Fix) -> Iterator[Row]:
    yield Row("Fix", [fix.advice])
    if fix.call:
        yield Row("", [fix.call], is_code=True)
    elif fix.settings:
        settings = (f"{name}={number(getattr(fix.settings, name), 6)}" for name in SETTING_NAMES)
        yield Row("", [", ".join([fix.settings.dtype, *settings])])
    proof = (
        f"passed on {fix.passed} of {fix.tried} fresh seeds" if fix.tried else None,
        None if fix.detects is None else f"still catches a gradient that is {percent(fix.detects)} off",
    )
    if any(proof):
        yield Row("", [f"This {' and '.join(filter(None, proof))}."])


def _in_brief(finding: Finding, first: Finding | None) -> str:
    line = line_at_fault(finding)
    is_new = line and not (first and line == line_at_fault(first))
    return f"{finding.rule or label(finding)}: {finding.summary}" + (f" At {line}." if is_new else "")


def _unchecked(op: OpResult, most: int | None) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for each in op.unchecked:
        subject, within, where = each.what.partition(" in ")
        by_reason.setdefault(each.why, []).append(_CHECKS.get(subject, subject) + within + where)
    return [f"{listed(subjects, most)}: {why}" for why, subjects in by_reason.items()]


def _test(op: OpResult, verbose: bool) -> str:
    is_in_command = op.findings and op.test and op.test in op.reproduce
    return "" if is_in_command and not verbose else op.test or ""


def _test_misses(op: OpResult) -> str:
    misses = [f"{name} {percent(error)} off" for name, error in (op.test_misses or {}).items() if error]
    return f"It still passes with the gradient of {listed(misses)}." if misses else ""


def _notes(op: OpResult, verbose: bool) -> list[str]:
    """Notes qualify a verdict, and a defect needs none. Those of a scanned script also say what it wrote."""
    if verbose:
        return op.notes
    if WHOLE_STEP in op.checked:
        return [" ".join(op.notes)]
    return [] if op.defect else op.notes


def _reach(op: OpResult) -> Iterator[Row]:
    if op.resolution is not None and not op.defect:
        owner = "parameter" if WHOLE_STEP in op.checked else "input"
        text = f"An error of {percent(op.resolution)} in any {owner}'s gradient would have shown."
        yield Row("Resolution", [text])
    if modes := wording.modes_left_out(op):
        yield Row("Modes", [f"not asked for, so not examined: {', '.join(modes)}"])


def _expectation(op: OpResult, verbose: bool) -> str:
    met = expect_met(op)
    if met is False:
        return f"{op.expect}: NOT met, found {label(op)}"
    return f"{op.expect}: met" if met and verbose else ""
