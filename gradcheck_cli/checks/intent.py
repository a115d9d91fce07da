"""Defects that the op's author may have meant, and advice in the terms of the way in that was used."""

from __future__ import annotations

from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan, WayIn
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import number, round_up
from gradcheck_cli.results.quoting import shell_command

_LOOSEST_APPROXIMATION = 0.01  # nobody means a solver or a series to be further off
_LONGER = 10  # times the timeout that ran out
_WRITE_A_TEST = "a test that compares their outputs and gradients is judged too"
_TO_COMPARE: dict[WayIn, str] = {
    "spec": "name it as reference: in the spec, and add checks: [reference]",
    "api": "pass it as reference=",
    "watch": _WRITE_A_TEST,
    "pytest": _WRITE_A_TEST,
    "scan": "call gradcheck_cli.assert_gradients(op, inputs, reference=plain)",
}
NO_AUTOGRAD_GRAD = Obligation(
    "autograd.grad",
    Status.REFUSED,
    "the backward fills .grad itself or refuses it, so all checks called backward() and read .grad",
)


def is_surrogate(allowed: Finding) -> bool:
    """Whether an allowed finding declares a gradient to be no derivative, so that nothing can confirm it."""
    is_value = (allowed.verdict, allowed.cause, allowed.mode) == ("wrong-gradient", "value", None)
    return is_value and allowed.rule != "stop-gradient"


def _covering_max_error(found: Finding) -> float | None:
    """Returns a `max_error` above the finding's error, if that is small enough to be an approximation."""
    error = found.size.error if found.size and found.cause == "value" and not found.mode else None
    return round_up(2 * error) if error and error <= _LOOSEST_APPROXIMATION else None


def to_allow(way_in: WayIn, rule: str) -> str:
    """Returns an instruction such as "pass --allow in-place". `rule` may be RULE:NAME."""
    in_yaml = rule if rule.replace("-", "").isalnum() else repr(rule)
    return _to_set(way_in, "allow", shell_command(rule), f"[{in_yaml if way_in == 'spec' else repr(rule)}]")


def _to_set(way_in: WayIn, key: str, on_command_line: str, value: str | None = None) -> str:
    """Returns how to give an option. `value` is its form in YAML or Python, if that is another."""
    flag, value = f"{key.replace('_', '-')} {on_command_line}", value or on_command_line
    return {
        "spec": f"add {key}: {value} to the op in its spec",
        "api": f"pass {key}={value}",
        "pytest": f"pass --gradcheck-doctor-{flag}, or mark the test with "
        f"@pytest.mark.gradcheck_doctor({key}={value})",
    }.get(way_in, f"pass --{flag}")


def if_intended(plan: OpPlan, found: Finding) -> str | None:
    """Returns a sentence on how to declare the defect, if its author may have meant it."""
    if not found.defect:
        return None
    if found.rule in IN_PLACE:
        return f"If it is on purpose, to save memory, {to_allow(plan.way_in, 'in-place')}."
    if found.rule:
        rule = ":".join([found.rule, *plan.names_for(found)[:1]])
        when = "your callers keep to one layout" if found.rule == "contiguous-input" else "it is on purpose"
        return f"If {when}, {to_allow(plan.way_in, rule)}."
    if limit := _covering_max_error(found):
        return f"If it is an approximation on purpose, {_to_set(plan.way_in, 'max_error', number(limit))}."
    return None


def way_in_advice(plan: OpPlan, found: Finding) -> str | None:
    """Returns the sentence after a finding's remedy, which depends on how the tool was called."""
    way_in = plan.way_in
    if intended := if_intended(plan, found):
        return intended
    # A scan has no test whose tolerances might tempt, and a mode's fault may be torch's.
    if found.defect and found.cause == "value" and not found.mode and way_in != "scan":
        blame = (
            "this is a bug in the op" if found.input else "the op and the reference compute different things"
        )
        return f"No tolerance will help: {blame}."
    if found.cause == "timeout" and way_in != "pytest":
        return f"Or {_to_set(way_in, 'timeout', f'{_LONGER * plan.timeout:g}')}."
    if (found.cause == "unsupported" or "too_noisy" in found.conditions) and not plan.is_held_to_reference:
        return f"A 16-bit or noisy op is best compared with a plain-torch version: {_TO_COMPARE[way_in]}."
    if found.cause == "reference" and found.input and way_in in ("spec", "api"):
        instruction = _to_set(way_in, "surrogate", "true" if way_in == "spec" else "True")
        return f"If its gradient is a surrogate on purpose, {instruction}."
    return None


def fails_by_design(result: OpResult) -> bool:
    """Whether torch's check fails only through in-place work, an allowed rule or a convention."""
    in_place = any(trial.passes_on_copies for trial in result.trials)
    wrapped = any(f.conditions.get("shielded") or f.conditions.get("conventions") for f in result.findings)
    fills_grad = any(each.what.split()[0] == NO_AUTOGRAD_GRAD.what for each in result.unchecked)
    allowed = any(found.rule in ("surrogate", "stop-gradient") for found in result.allowed)
    return in_place or wrapped or fills_grad or allowed
