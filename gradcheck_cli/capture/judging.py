"""Diagnoses a captured call, and squares the result with what the user's own call did.

The invariant: a call that failed is harmless only if a finding explains that kind of failure, and whatever
else the call asked of stock passes once the fix is applied. It is never a `pass`.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.copies import PickledCopy
from gradcheck_cli.capture.routes import Interrupted, Route, WorkerRoute
from gradcheck_cli.checks.intent import fails_by_design
from gradcheck_cli.checks.modes.judge import says_it_lacks
from gradcheck_cli.isolation.nursery import Stopped
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.options import read_modes
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.catalog import budget_advice, entry_for
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import (
    Finding,
    Fix,
    FixSettings,
    Obligation,
    OpResult,
    Status,
    Trial,
    Verdict,
)
from gradcheck_cli.session.budget import CUTS
from gradcheck_cli.session.investigation import OnVerdict
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system.disk import DiskFull
from gradcheck_cli.system.frames import relative_to_cwd

# The inputs never change, so more seeds would add little.
_REPEATS = 3
_VARIED = "Every seed used these same inputs. Only the cotangents and the generators' seeds were varied."
_UNCOMPARED = "This was found on a pickled copy, and there was no time to compare that with your own call."
# For each way to fail, the verdicts and causes that can account for it.
_EXPLAINED_BY = {
    "mismatch": {"precision", "randomness"},
    "not-reentrant": {"reordering", "randomness"},
}
# How stock refuses what the trials make dense, with the claim and the advice.
_SPARSE_REFUSALS = {
    "Sparse output is not supported": (
        "Stock gradcheck takes no sparse output, and at the second order no sparse gradient.",
        "Call to_dense() on the output inside the checked function. For a sparse input, check a function "
        "that builds it from its values.",
    ),
    r"grad is incorrect layout \(torch.sparse_\w+ is not torch.strided": (
        "Stock gradcheck takes no sparse gradient of a dense input.",
        "Check with the sparse gradient turned off.",
    ),
    r"'aten::eq.Scalar' with arguments from the 'Sparse": (
        "Stock gradcheck's test of undefined cotangents raises on a sparse gradient.",
        "Pass check_undefined_grad=False.",
    ),
}
# Stock judges these without its tolerances. Fast mode projects the very Jacobian that the probes explain.
_NEED_NO_TOLERANCE = {"fast_mode", "check_batched_grad", "check_grad_dtypes"}
_TO_SUPPORT = {
    "forward": "Give the op a jvp, or leave the forward-mode options out of your call.",
    "vmap": "Build the backward from operators that vmap can batch, or leave the batched checks out.",
}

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
        masked=call.masked,
        repeats=_REPEATS,
        reproduce=reproduce,
        declared_at=call.key.site,
        op_names=(call.function, name),
        notes=(f"The call was {call.function}({call.inputs}). {_VARIED}", *call.notes),
    )


def judge(
    plan: OpPlan,
    call: CapturedCall,
    observed: Ending | None,
    route: Route | None,
    pickled: WorkerRoute | None = None,
    confirm: Confirm = lambda result: result,
    on_verdict: OnVerdict = lambda result: None,
) -> OpResult:
    """Returns the call's diagnosis, from `pickled` if that acts like the original, or else by `route`.

    `observed` is how the call ended in the user's process, if it was made there. One budget covers all of
    it. `on_verdict` gets a verdict that is known before its fix has run. An interrupt raises Interrupted.
    """
    plan = replace(plan, modes=read_modes([*plan.modes, *call.modes]))
    identity = f"{relative_to_cwd(call.key.site).rpartition(':')[0]}: {call.identity}"
    if obstacle := call.obstacle or (not route and not pickled and _out_of_reach(call)):
        said = [_describe_ending(observed)] if observed else []
        return replace(_overruled(_blank(plan), "inconclusive", None, obstacle, said), identity=identity)
    started = time.monotonic()

    def timed(result: OpResult) -> OpResult:
        seconds = round(time.monotonic() - started, 2)
        return decide(replace(result, seconds=seconds, identity=identity), call.unchecked)

    plan = plan.started()
    copy = PickledCopy(pickled, plan, call, observed, is_only_way=route is None) if pickled else None
    judgement = _Judgement(plan, call, observed, copy, lambda result: on_verdict(timed(result)))
    try:
        return timed(judgement.squared(*judgement.examine(route, confirm)))
    except DiskFull as error:
        return timed(unchecked_for_room(plan, error))
    except OutOfTime:
        return timed(judgement.earned() or judgement.out_of_time())
    except (Interrupted, Stopped):
        earned = judgement.earned()
        raise Interrupted(earned and timed(earned)) from None


class _Judgement:
    """One call on its way to a verdict. It keeps what is known so far, for when the work is cut."""

    def __init__(
        self,
        plan: OpPlan,
        call: CapturedCall,
        observed: Ending | None,
        copy: PickledCopy | None,
        on_verdict: OnVerdict,
    ) -> None:
        self.plan, self.call, self.observed, self.on_verdict = plan, call, observed, on_verdict
        self.copy = copy
        self.result: OpResult | None = None  # of the latest route
        self.counts: bool | None = None  # whether that route acts like the original; None until it is known

    def examine(self, route: Route | None, confirm: Confirm) -> tuple[Route, OpResult]:
        """Returns the route that counts, and its result: the pickled copy's, unless that acts differently."""
        if self.copy is None:
            assert route is not None
            return route, self.take(route)
        if self.plan.budget and self.copy.must_repeat_jacobians:
            self.copy.ending()  # no harmless verdict stands without it, and later there may be no time
        of_copy = self.take(self.copy.route)
        if self.weigh(of_copy) and (counted := confirm(of_copy)):
            return self.copy.route, counted
        if route is None:
            errors = [found for found in of_copy.findings if found.verdict == "error"]
            said = [f"The copy says: {line}" for found in errors[:1] for line in found.evidence[:1]]
            blank = replace(_blank(self.plan), device=of_copy.device)
            return self.copy.route, _overruled(blank, "inconclusive", None, _out_of_reach(self.call), said)
        result = self.take(route)
        fails_alike = result.verdict == "error" and _claims(result) == _claims(of_copy)
        return (self.copy.route, of_copy) if fails_alike else (route, result)

    def take(self, route: Route) -> OpResult:
        self.result, self.counts = None, None if self.copy and route is self.copy.route else True
        try:
            self.result = route.examine(self.plan, self.announce)
        except Interrupted as interrupt:
            self.result = interrupt.result
            raise
        return self.result

    def announce(self, result: OpResult) -> None:
        with suppress(*CUTS):
            if self.weigh(result) and self.needs_no_fix(result):
                self.on_verdict(result)

    def weigh(self, result: OpResult) -> bool:
        """Whether the latest route's result counts."""
        if self.counts is None:
            self.counts = self.copy is None or self.copy.acts_like_original(result)
        return self.counts

    def squared(self, route: Route, result: OpResult) -> OpResult:
        call, ending = self.call, self.observed
        if ending is None and result.defect is False and (call.extras or result.findings):
            ending = route.own_check(self.plan)
        if ending is None:
            return result
        if result.defect is False and (refused := _refused_mode(call, ending)):
            summary = f"Your call asks for the mode {refused}, which the op refuses. The backward checks out."
            overruled = _overruled(result, "error", "unsupported", summary, [_describe_ending(ending)])
            return replace(overruled, fix=Fix(_TO_SUPPORT[refused]))
        if result.defect is False and (refusal := _sparse_refusal(ending)):
            if self.observed is None:
                return result  # the user asked us, and not stock
            overruled = _overruled(result, "precision", "sparse", refusal[0], [_describe_ending(ending)])
            besides = f" Then: {result.fix.advice}" if result.fix and result.findings else ""
            fix = Fix(
                f"{refusal[1]}{besides} Or use gradcheck_cli.assert_gradients, which takes it as it is."
            )
            return replace(overruled, fix=fix, resolution=result.resolution)
        if (
            result.defect is False
            and ending.failed
            and (doubt := _doubt(self.plan, call, ending, result, route))
        ):
            return _overruled(result, "inconclusive", None, doubt[0], [_describe_ending(ending), *doubt[1:]])
        result = replace(result, notes=[_describe_ending(ending), *result.notes])
        if unprobed := call.unprobed(call.modes):
            retried = result.defect is False and ending.failed and result.fix and result.fix.settings
            after = ", though your call passes with that at the fix's settings" if retried else ""
            why = f"the trials and probes do not repeat it{after}"
            result = decide(
                result, [Obligation(f"the option {', '.join(unprobed)}", Status.NOT_APPLICABLE, why)]
            )
        return result

    def needs_no_fix(self, result: OpResult) -> bool:
        """Whether the verdict stands without making the user's call again, at the fix's settings."""
        observed = self.observed
        if result.defect is not False or (observed and not observed.failed):
            return True
        return set(self.call.extras) <= {"fast_mode"} and (observed is None or _explains(result, observed))

    def earned(self) -> OpResult | None:
        """Returns the result that stands although the rest of the work was cut, if any does."""
        result, counts = self.result, self.counts
        if result and counts is None:
            with suppress(*CUTS):
                counts = self.weigh(result)
        if result is None or counts is False or not self.needs_no_fix(result):
            return None
        if result.defect is False and not counts:
            return None
        said = [_describe_ending(self.observed)] if self.observed else []
        uncompared = [_UNCOMPARED] if not counts and result.verdict != "inconclusive" else []
        return replace(result, notes=[*said, *result.notes, *uncompared])

    def out_of_time(self) -> OpResult:
        asks = f", with {', '.join(self.call.extras)}" if self.call.extras and self.counts else ""
        summary = f"The budget ran out before your own call could be made again{asks}."
        said = [_describe_ending(self.observed)] if self.observed else []
        result = self.result or replace(
            _blank(self.plan), trials=_not_run(self.plan), device=self.plan.device
        )
        return replace(
            _overruled(result, "inconclusive", None, summary, said), fix=Fix(budget_advice(self.plan.budget))
        )


def script_result(name: str, summary: str, evidence: list[str], *, failed: bool, reproduce: str) -> OpResult:
    """Returns the result for a script that `failed`, or that gave nothing to diagnose."""
    blank = _blank(OpPlan(name, OpSource(), "cpu", reproduce=reproduce))
    if failed:
        return _overruled(blank, "error", "exception", summary, evidence)
    return _overruled(blank, "inconclusive", None, summary, evidence)


def _out_of_reach(call: CapturedCall) -> str:
    return (
        f"The function {call.why_no_copy}, and no fork of your process could be kept, as once it uses a GPU. "
        "Call gradcheck_cli.diagnose in its place, which can probe it in your own process."
    )


def _not_run(plan: OpPlan) -> list[Trial]:
    check, dtype, setting = plan.checks[0], plan.dtypes[0], vars(plan.settings[0])
    return [Trial(check, dtype, seed=seed, params={}, outcome="not-run", **setting) for seed in plan.seeds]


def _claims(result: OpResult) -> list[tuple[str, list[str]]]:
    return [(finding.summary, finding.evidence) for finding in result.findings[:1]]


def _explains(result: OpResult, ending: Ending) -> bool:
    found = {name for finding in result.findings for name in (finding.verdict, finding.cause)}
    # With forward mode shown to agree with the backward, the same reasons make its Jacobian mismatch.
    by_forward_mode = "forward" in result.checked and "forward mode mismatch" in ending.message
    reasons = _EXPLAINED_BY.get("mismatch" if by_forward_mode else ending.outcome, set())
    # Without `masked`, stock hands the op more stored elements than it may expect.
    raises_alike = ending.outcome == "exception" and any(t.outcome == "exception" for t in result.trials)
    return bool(reasons & found) or (raises_alike and "sparse" in found) or fails_by_design(result)


def _sparse_refusal(ending: Ending) -> tuple[str, str] | None:
    return next((words for said, words in _SPARSE_REFUSALS.items() if re.search(said, ending.message)), None)


def _refused_mode(call: CapturedCall, ending: Ending) -> str | None:
    """Returns the mode whose refusal the call failed of, if it did."""
    return next((mode for mode in call.modes if ending.failed and says_it_lacks(mode, ending.message)), None)


def _doubt(plan: OpPlan, call: CapturedCall, ending: Ending, result: OpResult, route: Route) -> list[str]:
    """Returns why a harmless result does not excuse the failed call: a claim, then evidence. Or nothing."""
    extras = ", ".join(call.extras)
    if not _explains(result, ending):
        left = ", ".join(call.unprobed(result.checked))
        unprobed = [f"It asks for what no probe examined: {left}."] if left else []
        return [
            "The backward checks out, but nothing that was found explains why your call failed.",
            *unprobed,
        ]
    fix = result.fix or Fix("")
    if fails_by_design(result):
        return []  # no setting would make it pass
    if fix.tried and not extras:
        return []  # the whole of stock's check passed with the fix
    if plan.seconds_left <= 0:
        raise OutOfTime
    if fix.settings:
        settings, how = fix.settings, f"with {extras} your call fails even at the fix's settings"
    elif _NEED_NO_TOLERANCE.issuperset(call.unprobed(result.checked)):
        # Stock stopped at the Jacobian, so its later checks have yet to run.
        settings = FixSettings(call.dtype, call.setting.eps, math.inf, 0.0, math.inf, call.masked)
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
        "Look at the part that the error names. If it names none, the failure may be rare: describe the op "
        "in a spec and run it on more seeds."
    )
    fix = Fix(advice) if result.trials else None
    return decide(replace(result, findings=findings, fix=fix, resolution=None))
