"""Diagnoses a captured call, and squares the result with what the user's own call did.

The invariant: a call that failed is harmless only if a finding explains that kind of failure, and whatever
else the call asked of stock passes once the fix is applied. It is never a `pass`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.routes import Route, WorkerRoute
from gradcheck_cli.catalog import entry_for
from gradcheck_cli.model import Finding, Fix, FixSettings, OpResult, Verdict
from gradcheck_cli.plan import OpPlan, OpSource

# The inputs never change, so more seeds would add little.
_REPEATS = 3
_VARIED = "Every seed used these same inputs. Only the cotangents and the generators' seeds were varied."
# For each way to fail, the verdicts and causes that can account for it.
_EXPLAINED_BY = {
    "mismatch": {"precision", "randomness"},
    "not-reentrant": {"reordering", "randomness"},
}
_BY_NUMBERS = ("precision", "wrong-gradient")  # verdicts on ops whose Jacobians should repeat
# Stock judges these without its tolerances. Fast mode projects the very Jacobian that the probes explain.
_NEED_NO_TOLERANCE = {"fast_mode", "check_batched_grad", "check_grad_dtypes"}

# Gets a pickled copy's result. Returns it, perhaps with a note, or None if the copy does not count.
Confirm = Callable[[OpResult], OpResult | None]


def plan_for(call: CapturedCall, name: str, reproduce: str = "") -> OpPlan:
    """Returns the plan for a captured call. Its source is blank, for each route to fill in."""
    return OpPlan(
        name,
        OpSource(),
        call.device,
        (call.dtype,),
        (call.stock_check,),
        (call.setting,),
        repeats=_REPEATS,
        reproduce=reproduce,
        declared_at=call.key.site,
        notes=(f"{call.stock_check} of {call.function}({call.inputs}). {_VARIED}", *call.notes),
    )


def judge(
    plan: OpPlan,
    call: CapturedCall,
    observed: Ending | None,
    route: Route,
    pickled: WorkerRoute | None = None,
    confirm: Confirm = lambda result: result,
) -> OpResult:
    """Returns the call's diagnosis, from `pickled` if that acts like the original, or else by `route`.

    `observed` is how the call ended in the user's process, if it was made there.
    """
    if call.obstacle:
        said = [_describe_ending(observed)] if observed else []
        return _overruled(_blank(plan), "inconclusive", None, call.obstacle, said)
    route, result = _examine(plan, call, observed, route, pickled, confirm)
    ending = observed
    if ending is None and result.defect is False and (call.extras or result.findings):
        ending = route.own_check(plan)
    if ending is None:
        return result
    notes = [_describe_ending(ending), *result.notes]
    if result.defect is False and ending.failed and (doubt := _doubt(plan, call, ending, result, route)):
        return _overruled(result, "inconclusive", None, doubt[0], [_describe_ending(ending), *doubt[1:]])
    if call.extras:
        retried = result.defect is False and ending.failed and result.fix and result.fix.settings
        after = " Your call passes with them at the fix's settings." if retried else ""
        notes.append(f"The trials and probes leave out these options: {', '.join(call.extras)}.{after}")
    return replace(result, notes=notes)


def script_result(name: str, summary: str, evidence: list[str], *, failed: bool, reproduce: str) -> OpResult:
    """Returns the result for a script that `failed`, or that gave nothing to diagnose."""
    blank = _blank(OpPlan(name, OpSource(), "cpu", reproduce=reproduce))
    if failed:
        return _overruled(blank, "error", "exception", summary, evidence)
    return _overruled(blank, "inconclusive", None, summary, evidence)


def _examine(
    plan: OpPlan,
    call: CapturedCall,
    observed: Ending | None,
    route: Route,
    pickled: WorkerRoute | None,
    confirm: Confirm,
) -> tuple[Route, OpResult]:
    """Returns the route that counts, and its result: the pickled copy's, unless that acts differently."""
    if pickled is None:
        return route, route.examine(plan)
    of_copy = pickled.examine(plan)
    if _acts_like_original(plan, call, observed, of_copy, pickled) and (counted := confirm(of_copy)):
        return pickled, counted
    result = route.examine(plan)
    fails_alike = result.verdict == "error" and _claims(result) == _claims(of_copy)
    return (pickled, of_copy) if fails_alike else (route, result)


def _claims(result: OpResult) -> list[tuple[str, list[str]]]:
    return [(finding.summary, finding.evidence) for finding in result.findings[:1]]


def _acts_like_original(
    plan: OpPlan, call: CapturedCall, observed: Ending | None, result: OpResult, route: WorkerRoute
) -> bool:
    if result.cause == "timeout" and (observed is None or observed.outcome == "timeout"):
        return True
    trouble = route.trouble(plan) if result.verdict == "error" else None
    if observed is None:
        # The other route is then the caller's own process, which must not be put at risk.
        return trouble is None or trouble.spoils_worker
    if trouble is not None:
        return Ending.raised(trouble.name, trouble.message).message == observed.message
    if observed.outcome == "crash" and result.verdict == "memory":
        return True
    # A mismatch in both proves little: rounding also fails a copy that has lost the bug, or gained one.
    may_have_gained = call.is_native and bool(result.defect)
    if observed.jacobians and _draws_nothing(call) and (may_have_gained or result.verdict in _BY_NUMBERS):
        return route.own_check(plan).jacobians == observed.jacobians
    if may_have_gained and (observed.failed or result.verdict != "memory"):
        return False  # there are no numbers to compare
    outcomes = {trial.outcome for trial in result.trials}
    return observed.outcome in outcomes or route.own_check(plan).outcome == observed.outcome


def _draws_nothing(call: CapturedCall) -> bool:
    return call.stock_check == "gradcheck" or "grad_outputs" in call.extras


def _doubt(plan: OpPlan, call: CapturedCall, ending: Ending, result: OpResult, route: Route) -> list[str]:
    """Returns why a harmless result does not excuse the failed call: a claim, then evidence. Or nothing."""
    extras = ", ".join(call.extras)
    found = {name for finding in result.findings for name in (finding.verdict, finding.cause)}
    if not _EXPLAINED_BY.get(ending.outcome, set()) & found:
        unprobed = [f"It asks for what no probe examines: {extras}."] if extras else []
        return [
            "The backward checks out, but nothing that was found explains why your call failed.",
            *unprobed,
        ]
    fix = result.fix or Fix("")
    if fix.tried and not extras:
        return []  # the whole of stock's check passed with the fix
    if fix.settings:
        settings, how = fix.settings, f"with {extras} your call fails even at the fix's settings"
    elif _NEED_NO_TOLERANCE.issuperset(call.extras):
        # Stock stopped at the Jacobian, so its later checks have yet to run.
        settings = FixSettings(call.dtype, call.setting.eps, math.inf, 0.0, math.inf)
        how = "your call fails even with no limit on the tolerances"
    else:
        return [f"The backward checks out, but {extras} cannot be tried until the other findings are mended."]
    retried = route.own_check(plan, settings)
    if not retried.failed:
        return []
    return [f"The backward checks out, but {how}.", f"There it says: {retried.message}"]


def _describe_ending(ending: Ending) -> str:
    if ending.outcome == "crash":
        return f"Your call ended its process: {ending.message}."
    return f"Your call failed: {ending.message}" if ending.failed else "Your call passed."


def _blank(plan: OpPlan) -> OpResult:
    notes = list(plan.notes)
    return OpResult(
        plan.name, "pass", None, False, reproduce=plan.reproduce, notes=notes, declared_at=plan.declared_at
    )


def _overruled(
    result: OpResult, verdict: Verdict, cause: str | None, summary: str, evidence: list[str]
) -> OpResult:
    defect = entry_for(verdict, cause).defect
    findings = [
        Finding(verdict, cause, defect, summary, evidence, location=result.declared_at),
        *result.findings,
    ]
    advice = (
        "Look at the part that the error names, such as the op's jvp or vmap rule. If it names none, the "
        "failure may be rare: describe the op in a spec and run it on more seeds."
    )
    fix = Fix(advice) if result.trials else None
    return replace(
        result, verdict=verdict, cause=cause, defect=defect, findings=findings, fix=fix, resolution=None
    )
