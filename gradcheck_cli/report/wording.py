"""The phrases that all formats share. They hold users' text raw: each format escapes it in its own way."""

from __future__ import annotations

import re
from collections import Counter
from typing import Literal

from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.options import IN_PLACE, MODES
from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.report.document import Report
from gradcheck_cli.results import catalog
from gradcheck_cli.results.decision import is_unearned
from gradcheck_cli.results.gate import Gate, Standing, expect_met
from gradcheck_cli.results.model import (
    NOT_TRIED,
    WHOLE_STEP,
    ExitCode,
    Finding,
    Fix,
    OpResult,
    Params,
    Status,
    label,
)
from gradcheck_cli.results.phrases import count, number, percent

Tone = Literal["defect", "unknown", "harmless", "pass", "skipped"]
SUMMARY_HEADINGS = ["Op", "Verdict", "Meaning", "Failed trials", "Gate"]
_RIGHT = "the gradient is right"
_FINE_RESOLUTION = 0.01  # a coarser one is too little to say so


def headline(op: OpResult, finding: Finding | None = None) -> str:
    """Returns that of the op or of one of its findings. Empty for a cause of a later release."""
    text = next((entry.headline for entry in catalog.ENTRIES if entry.label == label(finding or op)), "")
    if (shown := finding or next(iter(op.findings), None)) and shown.mode and shown.defect:
        return f"the op breaks in the mode {shown.mode}"
    if shown and is_unearned(shown):
        return "not everything was checked"
    if op.defect is not False:
        return text.removeprefix(f"{_RIGHT}, ")
    if WHOLE_STEP in op.checked:
        return text.replace(_RIGHT, "no fault outside the custom ops")
    if _leans_on_allowed(op):
        return text.replace(_RIGHT, "no finding beyond those allowed")
    if op.resolution is not None and op.resolution > _FINE_RESOLUTION:
        return text.replace(_RIGHT, f"no error above {percent(op.resolution)} was found")
    return text


def _leans_on_allowed(op: OpResult) -> bool:
    """Whether something that was set aside stands in the way of calling the gradient right."""
    findings = (found.defect is not False and found.rule not in IN_PLACE for found in op.allowed)
    return any(findings) or any(each.status is Status.ALLOWED for each in op.unchecked)


def tone(result: OpResult | Finding) -> Tone:
    if result.verdict in ("pass", "skipped"):
        return result.verdict
    if result.defect is None:
        return "unknown"
    return "defect" if result.defect else "harmless"


def params(values: Params) -> str:
    return " ".join(f"{name.removeprefix('@')}={value}" for name, value in values.items())


def failed_trials(op: OpResult) -> str:
    ran = [trial for trial in op.trials if trial.outcome not in NOT_TRIED]
    if not ran:
        return op.trials[0].outcome.replace("-", " ") if op.trials else "-"
    return f"{sum(trial.outcome != 'pass' for trial in ran)}/{len(ran)}"


def missed_by_stock(op: OpResult) -> str:
    """A remark for a defect whose trials all passed, which would otherwise look like a contradiction."""
    in_eager = not any(found.mode or CASE in found.params for found in op.findings[:1])
    missed = (
        op.defect
        and in_eager
        and op.trials
        and all(t.outcome == "pass" and t.check != "reference" for t in op.trials)
    )
    return "torch's own check passes, and so misses this defect." if missed else ""


def gate_remark(op: OpResult, gate: Gate) -> str:
    if objection := gate.objection(op):
        return f"FAIL: {objection}"
    remark = "as expected" if expect_met(op) else gate.standing(op).value
    return f"{remark}, {len(op.allowed)} allowed" if op.allowed else remark


def facts(finding: Finding) -> list[tuple[str, str]]:
    """Where and when a finding showed, as headings with their texts."""
    seed = None if finding.seed is None else f"seed {finding.seed}"
    trial = (finding.check, finding.dtype, seed, params(finding.params))
    rows = [
        ("Input", _input_at_fault(finding)),
        ("Seen in", ", ".join(filter(None, trial))),
        ("Mode", finding.mode),
        ("Module", finding.module),
        ("Step", None if finding.step is None else str(finding.step)),
        ("Rule", finding.rule),
        ("Boundary", "; ".join(finding.boundary)),
        ("Location", finding.location),
    ]
    return [(heading, text) for heading, text in rows if text]


def _input_at_fault(finding: Finding) -> str:
    if finding.input is None and finding.input_index is None:
        return ""
    name = f"{finding.input or 'input'}{finding.element or ''}"
    argument = None if finding.input_index is None else f"argument {finding.input_index}"
    output = None if finding.output is None else f"output element {finding.output}"
    return ", ".join(filter(None, (name, argument, output)))


def modes_left_out(op: OpResult) -> str:
    """Returns which modes were not asked for, and how to ask."""
    asked = {*op.checked, *(each.what.partition(" in ")[0] for each in op.unchecked)}
    left = [mode for mode in MODES if mode not in asked]
    has_modes = op.checked and WHOLE_STEP not in op.checked
    flag = "--gradcheck-doctor-modes" if op.test else "--modes"
    return f"not examined: {', '.join(left)}; ask with {flag}" if left and has_modes else ""


def _allowed(finding: Finding) -> str:
    where = f" At {finding.location}." if finding.location else ""
    return f"{finding.rule or label(finding)}: {finding.summary}{where}"


def gaps(op: OpResult) -> list[tuple[str, str]]:
    """What was not checked, and what the user's own test misses, as headings with their texts."""
    by_reason: dict[str, list[str]] = {}
    for each in op.unchecked:
        by_reason.setdefault(each.why, []).append(each.what)
    rows = [("Unchecked", f"{', '.join(subjects)}: {why}") for why, subjects in by_reason.items()]
    misses = [
        f"passes with the gradient of {name} {100 * error:.4g}% off"
        for name, error in (op.test_misses or {}).items()
        if error
    ]
    return rows + [("Test", text) for text in filter(None, (op.test, *misses))]


def remarks(op: OpResult) -> list[tuple[str, str]]:
    """What is said of the op as a whole, as headings with their texts."""
    rows = [("Allowed", _allowed(finding)) for finding in op.allowed]
    rows += gaps(op)
    rows += [("Note", note) for note in op.notes]
    if op.resolution is not None and not op.defect:
        owner = "parameter" if WHOLE_STEP in op.checked else "input"
        rows.append(
            (
                "Resolution",
                f"a relative error of {number(op.resolution, 2)} in any {owner}'s gradient would have shown",
            )
        )
    if line := modes_left_out(op):
        rows.append(("Modes", line))
    if (met := expect_met(op)) is not None:
        rows.append(("Expected", f"{op.expect}: {'met' if met else f'NOT met, found {label(op)}'}"))
    return rows


def fix_settings(fix: Fix) -> str:
    """The settings in words, for a fix that has no call to show them."""
    if fix.settings is None or fix.call:
        return ""
    tolerances = {name: getattr(fix.settings, name) for name in SETTING_NAMES}
    return ", ".join(
        [fix.settings.dtype, *(f"{name}={number(value, 6)}" for name, value in tolerances.items())]
    )


def fix_proof(fix: Fix) -> str:
    passed = f"passed {fix.passed}/{fix.tried} fresh seeds" if fix.tried else ""
    detects = (
        "" if fix.detects is None else f"still catches a planted error of {number(100 * fix.detects, 3)}%"
    )
    return "; ".join(filter(None, (passed, detects)))


def versions(environment: dict[str, str]) -> str:
    return ", ".join(f"{key.replace('_', '-')} {value}" for key, value in environment.items())


def environment(report: Report) -> str:
    shard = {"shard": str(report.shard)} if report.shard else {}
    return versions(report.run.environment | shard)


def tally(report: Report) -> str:
    verdicts = Counter(op.verdict for op in report.run.ops)
    parts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in catalog.VERDICTS if verdicts[verdict])
    nothing = "No op had a verdict yet." if report.run.interrupted else "No op was checked."
    return f"{count(len(report.run.ops), 'op')}: {parts}." if parts else nothing


def conclusion(report: Report) -> str:
    return f"Exit code {int(report.exit_code)}: {_exit_reason(report)}."


def _exit_reason(report: Report) -> str:
    ops, code = report.run.ops, report.exit_code
    standings = Counter(report.gate.standing(op) for op in ops)
    if code is ExitCode.INTERRUPTED:
        return "interrupted, so only the ops that had a verdict are reported"
    if code is ExitCode.FAILED:
        return f"{count(standings[Standing.FAILED], 'op')} failed the gate"
    if standings[Standing.UNSETTLED]:
        return f"{count(standings[Standing.UNSETTLED], 'op')} could not be settled"
    if code is ExitCode.UNSETTLED:
        return "every op was skipped" if ops else "there was nothing to check"
    if not ops:
        return "this shard is empty"
    expected = sum(bool(expect_met(op)) for op in ops)
    if expected:
        return f"nothing failed the gate, and {count(expected, 'op')} ended as expected"
    allowed = any(found.defect is not False for op in ops for found in op.allowed)
    return "no defect beyond those allowed" if allowed else "no defect found"


def claim(op: OpResult, gate: Gate) -> str:
    """The op's result in one sentence, for a CI system's list of failures."""
    objection = f"expected {op.expect}" if expect_met(op) is False else gate.objection(op)
    summary = op.findings[0].summary if op.findings else headline(op)
    return f"{label(op)} ({objection}): {summary}" if objection else f"{label(op)}: {summary}"


def file_and_line(location: str | None) -> tuple[str, int] | None:
    match = re.match(r"(.+?):(\d+)\b", location or "")
    return (match[1], int(match[2])) if match else None
