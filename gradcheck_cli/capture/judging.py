"""Diagnoses a captured call, and reconciles the result with how the user's own check ended.

The invariant: a call that failed is harmless only if a finding explains that kind of failure, and whatever
else the call asked of gradcheck passes once the fix is applied. It is never a `pass`.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.copies import PickledCopy
from gradcheck_cli.capture.routes import Interrupted, Route, WorkerRoute
from gradcheck_cli.checks.intent import fails_by_design
from gradcheck_cli.checks.modes.judge import says_it_lacks
from gradcheck_cli.isolation.fork_server import Stopped
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.options import read_modes
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.catalog import budget_advice
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import (
    Finding,
    Fix,
    FixSettings,
    Obligation,
    OpResult,
    Status,
    Trial,
)
from gradcheck_cli.session.budget import CUTS
from gradcheck_cli.session.investigation import OnVerdict
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system.disk import DiskFull

# The inputs never change, so more seeds would add little.
_REPEATS = 3
_UNCOMPARED = "This was found on a pickled copy, and there was no time to compare that with your own call."
# For each way to fail, the verdicts and causes that can account for it.
_EXPLAINED_BY = {
    "mismatch": {"precision", "randomness"},
    "not-reentrant": {"reordering", "randomness"},
}
# How torch's gradcheck refuses the sparse tensors that our trials make dense, with the claim and the advice.
_SPARSE_REFUSALS = {
    "Sparse output is not supported": (
        "torch's gradcheck takes no sparse output, and at the second order no sparse gradient.",
        "Call to_dense() on the output inside the checked function. For a sparse input, check a function "
        "that builds it from its values.",
    ),
    r"grad is incorrect layout \(torch.sparse_\w+ is not torch.strided": (
        "torch's gradcheck takes no sparse gradient of a dense input.",
        "Check with the sparse gradient turned off.",
    ),
    r"'aten::eq.Scalar' with arguments from the 'Sparse": (
        "The test that torch's gradcheck makes with an undefined grad_output raises on a sparse gradient.",
        "Pass check_undefined_grad=False.",
    ),
}
# gradcheck judges these without its tolerances. Fast mode projects the very Jacobian that the probes explain.
_NEED_NO_TOLERANCE = {"fast_mode", "check_batched_grad", "check_grad_dtypes"}
_TO_SUPPORT = {
    "forward": "Give the op a jvp, or leave the forward-mode options out of your call.",
    "vmap": "Build the backward from operators that vmap can batch, or leave the batched checks out.",
}

# Gets a pickled copy's result. Returns it, perhaps with a note, or None if the copy does not count.
Confirm = Callable[[OpResult], OpResult | None]


def plan_for(call: CapturedCall, name: str) -> OpPlan:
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
        declared_at=call.key.site,
        op_names=(call.function, name),
        notes=(f"The call was {call.function}({call.inputs}). Only these inputs were checked.", *call.notes),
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
    if observed and not observed.failed and call.proves_determinism:
        plan = replace(plan, repeats=1)  # other seeds would measure the same Jacobian
    identity = f"{call.key.file}: {call.identity}"
    if call.obstacle or not (route or pickled):
        said = _describe(observed)
        found = doubt("obstacle", call.obstacle, *said) if call.obstacle else _out_of_reach(call, *said)
        return replace(led_by(found, blank_result(plan)), identity=identity)
    started = time.monotonic()

    def finished(result: OpResult) -> OpResult:
        seconds = round(time.monotonic() - started, 2)
        return decide(replace(result, seconds=seconds, identity=identity), call.unchecked)

    plan = plan.started()
    copy = PickledCopy(pickled, plan, call, observed, is_only_way=route is None) if pickled else None
    diagnosis = _CallDiagnosis(plan, call, observed, copy, lambda result: on_verdict(finished(result)))
    try:
        return finished(diagnosis.reconciled(*diagnosis.examine(route, confirm)))
    except DiskFull as error:
        return finished(unchecked_for_room(plan, error))
    except OutOfTime:
        return finished(diagnosis.so_far() or diagnosis.out_of_time())
    except (Interrupted, Stopped):
        known = diagnosis.so_far()
        raise Interrupted(known and finished(known)) from None


@dataclass
class _CallDiagnosis:
    """One call on its way to a verdict. It keeps what is known so far, for when the work is cut."""

    plan: OpPlan
    call: CapturedCall
    observed: Ending | None
    copy: PickledCopy | None
    on_verdict: OnVerdict
    result: OpResult | None = None  # of the latest route
    is_faithful: bool | None = None  # whether that route acts like the original; None until it is known

    def examine(self, route: Route | None, confirm: Confirm) -> tuple[Route, OpResult]:
        """Returns the route that counts, and its result: the pickled copy's, unless that acts differently."""
        if self.copy is None:
            assert route is not None
            return route, self._run(route)
        if self.plan.budget and self.copy.must_repeat_jacobians:
            self.copy.ending()  # no harmless verdict stands without it, and later there may be no time
        of_copy = self._run(self.copy.route)
        if self._counts(of_copy) and (confirmed := confirm(of_copy)):
            return self.copy.route, confirmed
        if route is None:
            errors = [found for found in of_copy.findings if found.verdict == "error"]
            said = [f"The copy says: {line}" for found in errors[:1] for line in found.evidence[:1]]
            blank = replace(blank_result(self.plan), device=of_copy.device)
            return self.copy.route, led_by(_out_of_reach(self.call, *said), blank)
        result = self._run(route)
        fails_alike = result.verdict == "error" and _claims(result) == _claims(of_copy)
        return (self.copy.route, of_copy) if fails_alike else (route, result)

    def _run(self, route: Route) -> OpResult:
        self.result, self.is_faithful = None, None if self.copy and route is self.copy.route else True
        try:
            self.result = route.examine(self.plan, self._announce)
        except Interrupted as interrupt:
            self.result = interrupt.result
            raise
        return self.result

    def _announce(self, result: OpResult) -> None:
        with suppress(*CUTS):
            if self._counts(result) and self._stands_without_fix(result):
                self.on_verdict(result)

    def _counts(self, result: OpResult) -> bool:
        """Whether the latest route acts like the original. The copy is tried only once."""
        if self.is_faithful is None:
            self.is_faithful = self.copy is None or self.copy.acts_like_original(result)
        return self.is_faithful

    def _stands_without_fix(self, result: OpResult) -> bool:
        """Whether the verdict stands without making the user's call again, at the fix's settings."""
        observed = self.observed
        if result.defect is not False or (observed and not observed.failed):
            return True
        return set(self.call.extras) <= {"fast_mode"} and (observed is None or _explains(result, observed))

    def reconciled(self, route: Route, result: OpResult) -> OpResult:
        """Returns the result with how the user's own check ended, which may overrule a harmless one."""
        call, ending = self.call, self.observed
        if ending is None and result.defect is False and (call.extras or result.findings):
            ending = route.own_check(self.plan)
        if ending is None:
            return result
        is_cleared = result.defect is False and ending.failed
        if is_cleared and (overruled := self._overruled(route, result, ending)):
            return overruled
        result = replace(result, notes=[*_describe(ending), *result.notes])
        if not (unprobed := call.unprobed(call.modes)):
            return result
        why = "the diagnosis does not use it"
        if is_cleared and result.fix and result.fix.settings:
            why += ", though your call passes with it at the fix's settings"
        return decide(result, [Obligation(f"the option {', '.join(unprobed)}", Status.NOT_APPLICABLE, why)])

    def _overruled(self, route: Route, result: OpResult, ending: Ending) -> OpResult | None:
        """Returns what a harmless result becomes beside the failed check, or None if it explains that."""
        said = _describe(ending)
        if refused := next((mode for mode in self.call.modes if says_it_lacks(mode, ending.message)), None):
            summary = f"Your call asks for the mode {refused}, which the op refuses. The backward checks out."
            found = Finding("error", "unsupported", None, summary, said, conditions={"subject": refused})
            return led_by(found, result, _TO_SUPPORT[refused])
        for pattern, (summary, advice) in _SPARSE_REFUSALS.items():
            if re.search(pattern, ending.message):
                if self.observed is None:
                    return result  # the user asked us, and not gradcheck
                besides = f" Then: {result.fix.advice}" if result.fix and result.findings else ""
                advice = f"{advice}{besides} Or use gradcheck_cli.assert_gradients, which takes it as it is."
                refusal = led_by(Finding("precision", "sparse", False, summary, said), result, advice)
                return replace(refusal, resolution=result.resolution)
        if unexplained := self._unexplained(route, result, ending):
            retry = "try other values of --seed" if self.plan.way_in == "watch" else "try other inputs"
            return led_by(
                unexplained, result, f"Start from your call's own error. If it is a rare one, {retry}."
            )
        return None

    def _unexplained(self, route: Route, result: OpResult, ending: Ending) -> Finding | None:
        """Returns the finding that the result does not account for the whole failed check, if so."""
        call, said = self.call, _describe(ending)
        extras, unprobed = ", ".join(call.extras), call.unprobed(result.checked)
        if not _explains(result, ending):
            said += [f"It has options that were not checked: {', '.join(unprobed)}."] if unprobed else []
            summary = "The backward checks out, but nothing that was found explains why your call failed."
            return doubt("unexplained", summary, *said)
        fix = result.fix or Fix("")
        if fails_by_design(result) or (fix.tried and not extras):
            return None  # no setting would make it pass, or the whole check has passed with the fix
        if self.plan.seconds_left <= 0:
            raise OutOfTime
        if fix.settings:
            settings, how = fix.settings, f"with {extras} your call fails even at the fix's settings"
        elif _NEED_NO_TOLERANCE.issuperset(unprobed):
            # gradcheck stopped at the Jacobian, so its later tests have yet to run.
            settings = FixSettings(call.dtype, call.setting.eps, math.inf, 0.0, math.inf, call.masked)
            how = "your call fails even with no limit on the tolerances"
        else:
            summary = (
                f"The backward checks out, but {extras} cannot be tried until the other findings are mended."
            )
            return doubt(f"untried {extras}", summary, *said)
        if not (retried := route.own_check(self.plan, settings)).failed:
            return None
        said.append(f"With those settings it says: {retried.message}")
        return doubt(f"still fails {extras}", f"The backward checks out, but {how}.", *said)

    def so_far(self) -> OpResult | None:
        """Returns the result that stands although the rest of the work was cut, if any does."""
        result = self.result
        if result is None:
            return None
        with suppress(*CUTS):
            self._counts(result)
        is_compared = self.is_faithful is not None
        if self.is_faithful is False or not self._stands_without_fix(result):
            return None
        if result.defect is False and not is_compared:
            return None
        uncompared = [] if is_compared or result.verdict == "inconclusive" else [_UNCOMPARED]
        return replace(result, notes=[*_describe(self.observed), *result.notes, *uncompared])

    def out_of_time(self) -> OpResult:
        plan = self.plan
        asks = f", with {', '.join(self.call.extras)}" if self.call.extras and self.is_faithful else ""
        summary = f"The budget ran out before your own call could be made again{asks}."
        result = self.result or replace(blank_result(plan), trials=_not_run(plan), device=plan.device)
        return led_by(doubt("budget", summary, *_describe(self.observed)), result, budget_advice(plan.budget))


def blank_result(plan: OpPlan) -> OpResult:
    notes = list(plan.notes)
    return OpResult(
        plan.name, "pass", None, False, reproduce=plan.reproduce, notes=notes, declared_at=plan.declared_at
    )


def doubt(subject: str, summary: str, *evidence: str) -> Finding:
    """Returns an inconclusive finding. A baseline knows it by its `subject`."""
    return Finding("inconclusive", None, None, summary, list(evidence), conditions={"subject": subject})


def led_by(found: Finding, result: OpResult, advice: str | None = None) -> OpResult:
    """Returns the result with this finding first, so that it gives the verdict."""
    findings = [replace(found, location=result.declared_at), *result.findings]
    return decide(replace(result, findings=findings, fix=Fix(advice) if advice else None, resolution=None))


def _out_of_reach(call: CapturedCall, *evidence: str) -> Finding:
    summary = (
        f"The function {call.why_no_copy}, and your process could not be forked, as happens once it uses a "
        "GPU. Call gradcheck_cli.diagnose in place of gradcheck: it can work in your own process."
    )
    return doubt("out of reach", summary, *evidence)


def _not_run(plan: OpPlan) -> list[Trial]:
    check, dtype, setting = plan.checks[0], plan.dtypes[0], vars(plan.settings[0])
    return [Trial(check, dtype, seed=seed, params={}, outcome="not-run", **setting) for seed in plan.seeds]


def _claims(result: OpResult) -> list[tuple[str, list[str]]]:
    return [(finding.summary, finding.evidence) for finding in result.findings[:1]]


def _explains(result: OpResult, ending: Ending) -> bool:
    """Whether a finding accounts for the way in which the user's check failed."""
    found = {name for finding in result.findings for name in (finding.verdict, finding.cause)}
    # With forward mode shown to agree with the backward, the same reasons make its Jacobian mismatch.
    by_forward_mode = "forward" in result.checked and "forward mode mismatch" in ending.message
    reasons = _EXPLAINED_BY.get("mismatch" if by_forward_mode else ending.outcome, set())
    # Without `masked`, gradcheck hands the op more stored elements than it may expect.
    raises_alike = ending.outcome == "exception" and any(t.outcome == "exception" for t in result.trials)
    return bool(reasons & found) or (raises_alike and "sparse" in found) or fails_by_design(result)


def _describe(ending: Ending | None) -> list[str]:
    """Returns a sentence on how the user's own check ended, if it was made."""
    if ending is None:
        return []
    if ending.outcome == "crash":
        return [f"Your call ended its process: {ending.message}."]
    return [f"Your call failed: {ending.message}" if ending.failed else "Your call passed."]
