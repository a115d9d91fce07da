"""The phrases for an op's title and for a whole run, which all formats share."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from gradcheck_cli.plans.options import IN_PLACE, MODES
from gradcheck_cli.report.document import Report
from gradcheck_cli.results import catalog
from gradcheck_cli.results.decision import is_unearned
from gradcheck_cli.results.gate import Gate, Standing, expect_met
from gradcheck_cli.results.model import (
    NOT_TRIED,
    WHOLE_STEP,
    ExitCode,
    Finding,
    OpResult,
    Params,
    Status,
    label,
)
from gradcheck_cli.results.phrases import count, listed, percent

Tone = Literal["defect", "unknown", "harmless", "pass", "skipped"]
SUMMARY_HEADINGS = ["Op", "Verdict", "Meaning", "Failed trials", "Result"]
_RIGHT = "the gradient is right"
_FINE_RESOLUTION = 0.01  # a coarser one is too little to say so


def headline(op: OpResult, finding: Finding | None = None) -> str:
    """Returns the meaning of the op's verdict, or of one finding's. Empty for a cause of a later release."""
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
    if op.resolution and op.verdict == "pass":
        return f"{text}, to within {percent(op.resolution)}"
    return text


def _leans_on_allowed(op: OpResult) -> bool:
    """Whether something that was set aside stands in the way of calling the gradient right."""
    findings = (found.defect is not False and found.rule not in IN_PLACE for found in op.allowed)
    return any(findings) or any(each.status is Status.ALLOWED for each in op.unchecked)


def claim(op: OpResult) -> str:
    """Returns the op's result in one sentence."""
    text = headline(op)
    return op.findings[0].summary if op.findings else text[:1].upper() + text[1:]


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


def gate_remark(op: OpResult, gate: Gate) -> str:
    """Returns how the op counts towards the exit code."""
    if objection := gate.objection(op):
        return f"FAIL: {objection}"
    standing = gate.standing(op)
    remark = "no verdict" if standing is Standing.UNSETTLED else standing.value
    remark = "as expected" if expect_met(op) else remark
    return f"{remark}, {len(op.allowed)} allowed" if op.allowed else remark


def has_gaps(op: OpResult) -> bool:
    """Whether something was not checked, or the user's own test misses an error."""
    return bool(op.unchecked) or any((op.test_misses or {}).values())


def modes_left_out(op: OpResult) -> list[str]:
    """Returns the modes that were not asked for."""
    asked = {*op.checked, *(each.what.partition(" in ")[0] for each in op.unchecked)}
    has_modes = op.checked and WHOLE_STEP not in op.checked
    return [mode for mode in MODES if has_modes and mode not in asked]


def how_to_add_modes(report: Report) -> str:
    """Returns the limit of a run that found no defect, with the flag that lifts it."""
    ops = report.run.ops
    left = [mode for mode in MODES if any(mode in modes_left_out(op) for op in ops)]
    flag = "--gradcheck-doctor-modes" if any(op.test for op in ops) else "--modes"
    return (
        f"Not examined without {flag}: {listed(left)}." if left and not any(op.defect for op in ops) else ""
    )


def how_to_see_more(switch: str) -> str:
    return f"{switch} adds all the evidence, with trials and charts."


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
    if code is ExitCode.INTERRUPTED:
        return "interrupted, so only the ops that had a verdict are reported"
    if code is ExitCode.FAILED:
        reasons = Counter(_why_it_fails(op) for op in ops if report.gate.objection(op))
        return listed([f"{reason} in {count(amount, 'op')}" for reason, amount in reasons.items()])
    if unsettled := sum(report.gate.standing(op) is Standing.UNSETTLED for op in ops):
        return f"{count(unsettled, 'op')} could not be shown right or wrong"
    if code is ExitCode.UNSETTLED:
        return "every op was skipped" if ops else "there was nothing to check"
    if not ops:
        return "this shard is empty"
    if expected := sum(bool(expect_met(op)) for op in ops):
        return f"{count(expected, 'op')} ended as the spec expects, and nothing else failed"
    allowed = any(found.defect is not False for op in ops for found in op.allowed)
    return "no defect beyond those allowed" if allowed else "no defect found"


def _why_it_fails(op: OpResult) -> str:
    if expect_met(op) is False:
        return "another verdict than expected"
    return "a defect" if op.defect else "a verdict that --fail-on names"


def ci_message(op: OpResult, gate: Gate) -> str:
    """Returns the op's result in one line, for a CI system's list of failures."""
    objection = f"expected {op.expect}" if expect_met(op) is False else gate.objection(op)
    return f"{label(op)} ({objection}): {claim(op)}" if objection else f"{label(op)}: {claim(op)}"
