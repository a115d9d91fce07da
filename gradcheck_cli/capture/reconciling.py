"""Reconciles a captured call's diagnosis with how the user's own check ended.

The invariant: a call that failed is harmless only if a finding explains that kind of failure, and whatever
else the call asked of gradcheck passes once the fix is applied. It is never a `pass`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.routes import Route
from gradcheck_cli.checks.intent import fails_by_design
from gradcheck_cli.checks.modes.judge import says_it_lacks
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Finding, Fix, FixSettings, Obligation, OpResult, Status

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


@dataclass
class OwnCheck:
    """The check that the user made, or asked `diagnose` about."""

    plan: OpPlan
    call: CapturedCall
    observed: Ending | None  # how it ended in their process, if it was made there

    def stands_without_fix(self, result: OpResult) -> bool:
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
        result = replace(result, notes=[*how_it_ended(ending), *result.notes])
        if not (unprobed := call.unprobed(call.modes)):
            return result
        why = "the diagnosis does not use it"
        if is_cleared and result.fix and result.fix.settings:
            why += ", though your call passes with it at the fix's settings"
        return decide(result, [Obligation(f"the option {', '.join(unprobed)}", Status.NOT_APPLICABLE, why)])

    def _overruled(self, route: Route, result: OpResult, ending: Ending) -> OpResult | None:
        """Returns what a harmless result becomes beside the failed check, or None if it explains that."""
        said = how_it_ended(ending)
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
        call, said = self.call, how_it_ended(ending)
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


def _explains(result: OpResult, ending: Ending) -> bool:
    """Whether a finding accounts for the way in which the user's check failed."""
    found = {name for finding in result.findings for name in (finding.verdict, finding.cause)}
    # With forward mode shown to agree with the backward, the same reasons make its Jacobian mismatch.
    by_forward_mode = "forward" in result.checked and "forward mode mismatch" in ending.message
    reasons = _EXPLAINED_BY.get("mismatch" if by_forward_mode else ending.outcome, set())
    # Without `masked`, gradcheck hands the op more stored elements than it may expect.
    raises_alike = ending.outcome == "exception" and any(t.outcome == "exception" for t in result.trials)
    return bool(reasons & found) or (raises_alike and "sparse" in found) or fails_by_design(result)


def how_it_ended(ending: Ending | None) -> list[str]:
    """Returns a sentence on how the user's own check ended, if it was made."""
    if ending is None:
        return []
    if ending.outcome == "crash":
        return [f"Your call ended its process: {ending.message}."]
    return [f"Your call failed: {ending.message}" if ending.failed else "Your call passed."]
