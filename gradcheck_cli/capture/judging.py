"""Diagnoses a captured call: on its pickled copy if that acts like the original, or else by another route.

The user's own check is the control for the copy. Where they made none, `live/errands.py` makes a plain call.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from gradcheck_cli.capture.calls import CapturedCall, Ending
from gradcheck_cli.capture.reconciling import OwnCheck, blank_result, doubt, how_it_ended, led_by
from gradcheck_cli.capture.routes import Interrupted, Route
from gradcheck_cli.isolation.fork_server import Stopped
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.options import read_modes
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.catalog import budget_advice
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import (
    Finding,
    OpResult,
    Trial,
)
from gradcheck_cli.session.budget import CUTS
from gradcheck_cli.session.investigation import OnVerdict
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system.disk import DiskFull

# The inputs never change, so more seeds would add little.
_REPEATS = 3
_UNCOMPARED = "This was found on a pickled copy, and there was no time to compare that with your own call."
_BY_NUMBERS = ("precision", "wrong-gradient")  # verdicts on ops whose Jacobians should repeat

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
    pickled: Route | None = None,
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
        said = how_it_ended(observed)
        found = doubt("obstacle", call.obstacle, *said) if call.obstacle else _out_of_reach(call, *said)
        return replace(led_by(found, blank_result(plan)), identity=identity)
    started = time.monotonic()

    def finished(result: OpResult) -> OpResult:
        seconds = round(time.monotonic() - started, 2)
        return decide(replace(result, seconds=seconds, identity=identity), call.unchecked)

    plan = plan.started()
    diagnosis = _Diagnosis(plan, call, observed, pickled, route, lambda result: on_verdict(finished(result)))
    try:
        return finished(diagnosis.reconciled(*diagnosis.examine(confirm)))
    except DiskFull as error:
        return finished(unchecked_for_room(plan, error))
    except OutOfTime:
        return finished(diagnosis.so_far() or diagnosis.out_of_time())
    except (Interrupted, Stopped):
        known = diagnosis.so_far()
        raise Interrupted(known and finished(known)) from None


@dataclass
class _Diagnosis(OwnCheck):
    """One call on its way to a verdict. It keeps what is known so far, for when the work is cut."""

    copy: Route | None
    original: Route | None
    on_verdict: OnVerdict
    result: OpResult | None = None  # of the latest route
    is_faithful: bool | None = None  # whether that route acts like the original; None until it is known
    ending_of_copy: Ending | None = None

    def examine(self, confirm: Confirm) -> tuple[Route, OpResult]:
        """Returns the route that counts, and its result: the pickled copy's, unless that acts differently."""
        copy, original = self.copy, self.original
        if copy is None:
            assert original is not None
            return original, self._run(original)
        if self.plan.budget and self._must_repeat_jacobians:
            self._own_check_on(copy)  # no harmless verdict stands without it, and later there may be no time
        of_copy = self._run(copy)
        if self._counts(of_copy) and (confirmed := confirm(of_copy)):
            return copy, confirmed
        if original is None:
            errors = [found for found in of_copy.findings if found.verdict == "error"]
            said = [f"The copy says: {line}" for found in errors[:1] for line in found.evidence[:1]]
            blank = replace(blank_result(self.plan), device=of_copy.device)
            return copy, led_by(_out_of_reach(self.call, *said), blank)
        result = self._run(original)
        fails_alike = result.verdict == "error" and _claims(result) == _claims(of_copy)
        return (copy, of_copy) if fails_alike else (original, result)

    def _run(self, route: Route) -> OpResult:
        """Runs the checks by this route, and keeps what they have found even if they are interrupted."""
        self.result, self.is_faithful = None, None if route is self.copy else True
        try:
            self.result = route.examine(self.plan, self._announce)
        except Interrupted as interrupt:
            self.result = interrupt.result
            raise
        return self.result

    def _announce(self, result: OpResult) -> None:
        with suppress(*CUTS):
            if self._counts(result) and self.stands_without_fix(result):
                self.on_verdict(result)

    def _counts(self, result: OpResult) -> bool:
        """Whether the latest route acts like the original. The copy is tried only once."""
        if self.copy and self.is_faithful is None:
            self.is_faithful = self._acts_like_original(self.copy, result)
        return bool(self.is_faithful)

    @property
    def _must_repeat_jacobians(self) -> bool:
        """Whether the user's check printed Jacobians that depend on no random grad_output."""
        draws_nothing = self.call.stock_check == "gradcheck" or "grad_outputs" in self.call.extras
        return bool(self.observed and self.observed.jacobians and draws_nothing)

    def _own_check_on(self, copy: Route) -> Ending:
        self.ending_of_copy = self.ending_of_copy or copy.own_check(self.plan)
        return self.ending_of_copy

    def _acts_like_original(self, copy: Route, result: OpResult) -> bool:
        """Whether the copy, whose diagnosis this is, fails or passes just as the original did."""
        observed = self.observed
        if result.cause == "timeout" and (observed is None or observed.outcome == "timeout"):
            return True
        trouble = copy.trouble(self.plan) if result.verdict == "error" else None
        if observed is None:
            # The other route is then the caller's own process, which must not be put at risk.
            return trouble is None or trouble.spoils_worker
        if trouble is not None:
            return Ending.raised(trouble.name, trouble.message).message == observed.message
        if observed.outcome == "crash" and result.verdict == "memory":
            return True
        # A mismatch in both proves little: rounding also fails a copy that has lost the bug, or gained one.
        may_have_gained = self.call.is_native and bool(result.defect)
        if self._must_repeat_jacobians and (may_have_gained or result.verdict in _BY_NUMBERS):
            return self._own_check_on(copy).jacobians == observed.jacobians
        if may_have_gained and self.original and (observed.failed or result.verdict != "memory"):
            return False  # there are no numbers to compare
        outcomes = {trial.outcome for trial in result.trials}
        return observed.outcome in outcomes or self._own_check_on(copy).outcome == observed.outcome

    def so_far(self) -> OpResult | None:
        """Returns the result that stands although the rest of the work was cut, if any does."""
        result = self.result
        if result is None:
            return None
        with suppress(*CUTS):
            self._counts(result)
        is_compared = self.is_faithful is not None
        if self.is_faithful is False or not self.stands_without_fix(result):
            return None
        if result.defect is False and not is_compared:
            return None
        uncompared = [] if is_compared or result.verdict == "inconclusive" else [_UNCOMPARED]
        return replace(result, notes=[*how_it_ended(self.observed), *result.notes, *uncompared])

    def out_of_time(self) -> OpResult:
        """Returns the result for a budget that ended before any verdict could stand."""
        plan = self.plan
        asks = f", with {', '.join(self.call.extras)}" if self.call.extras and self.is_faithful else ""
        summary = f"The budget ran out before your own call could be made again{asks}."
        result = self.result or replace(blank_result(plan), trials=_not_run(plan), device=plan.device)
        found = doubt("budget", summary, *how_it_ended(self.observed))
        return led_by(found, result, budget_advice(plan.budget))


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
