"""Defects that the op's author may have meant, and the exact words that declare them."""

from __future__ import annotations

import shlex

from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan, WayIn
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import number, round_up

_LOOSEST_APPROXIMATION = 0.01  # nobody means a solver or a series to be further off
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


def may_be_intended(found: Finding) -> bool:
    return bool(found.defect and (found.rule or _covering_max_error(found)))


def to_allow(way_in: WayIn, rule: str) -> str:
    """Returns an instruction such as "pass --allow in-place". `rule` may be RULE:NAME."""
    if way_in == "spec":
        return f"add allow: [{rule if rule.replace('-', '').isalnum() else repr(rule)}] to the op in its spec"
    if way_in == "api":
        return f"pass allow=[{rule!r}]"
    if way_in == "pytest":
        marker = f"@pytest.mark.gradcheck_doctor(allow=[{rule!r}])"
        return f"pass --gradcheck-doctor-allow {shlex.quote(rule)}, or mark the test with {marker}"
    return f"pass --allow {shlex.quote(rule)}"


def _to_raise_max_error(plan: OpPlan, limit: str) -> str:
    if plan.way_in == "spec":
        return f"add max_error: {limit} to the op in its spec"
    if plan.way_in == "api":
        return f"pass max_error={limit}"
    if plan.way_in == "pytest":
        marker = f"@pytest.mark.gradcheck_doctor(max_error={limit})"
        return f"pass --gradcheck-doctor-max-error={limit}, or mark the test with {marker}"
    return f"pass --max-error {limit}"


def if_intended(plan: OpPlan, found: Finding) -> str | None:
    """Returns a sentence on how to declare the defect, for the way in that was used."""
    if not may_be_intended(found):
        return None
    if found.rule in IN_PLACE:
        return f"If it is on purpose, to save memory, {to_allow(plan.way_in, 'in-place')}."
    if found.rule:
        rule = ":".join([found.rule, *plan.names_for(found)[:1]])
        return f"If it is on purpose, {to_allow(plan.way_in, rule)}."
    instruction = _to_raise_max_error(plan, number(_covering_max_error(found) or 0))
    return f"An error this small may be a solver's tolerance or an approximation. If it is, {instruction}."


def fails_by_design(result: OpResult) -> bool:
    """Whether stock's check fails only through in-place work, an allowed rule or a convention."""
    in_place = any(trial.passes_on_copies for trial in result.trials)
    wrapped = any(f.conditions.get("shielded") or f.conditions.get("conventions") for f in result.findings)
    fills_grad = any(each.what.split()[0] == NO_AUTOGRAD_GRAD.what for each in result.unchecked)
    allowed = any(found.rule in ("surrogate", "stop-gradient") for found in result.allowed)
    return in_place or wrapped or fills_grad or allowed
