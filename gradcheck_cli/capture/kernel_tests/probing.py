"""Runs the checks that a comparison leaves out: the probes once for each kernel, and finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradcheck_cli.capture.calls import CapturedCall
from gradcheck_cli.capture.kernel_tests.drafts import GRADIENT, PROBES, Draft
from gradcheck_cli.capture.routes import Route
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult

# Returns the call as plain data, with the routes through workers to it, the best first.
Prepare = Callable[[], tuple[CapturedCall, Sequence[Route]]]


class Probing:
    def __init__(self) -> None:
        self._probed: dict[object, OpResult | str] = {}  # by kernel and options; or why that was not possible

    def completed(self, draft: Draft, prepare: Prepare, here: Route | None = None) -> OpResult:
        """`here` is the test's own process, which gets only finite differences, and as the last resort."""
        plan = replace(draft.plan.started(), settings=(), repeats=1)
        allowing_in_place = (*plan.allow, *IN_PLACE)
        # The modes and exploring build on a gradient that the worker has confirmed.
        is_whole = bool(plan.modes or plan.explore)
        if draft.needs_probes:
            probes = replace(plan, only_checks=None if is_whole else PROBES)
            found = self._probes(
                draft, probes if draft.minds_in_place else replace(probes, allow=allowing_in_place), prepare
            )
            draft = (
                draft.without(PROBES, found) if isinstance(found, str) else draft.with_probed(found, PROBES)
            )
        if draft.needs_gradient and not _is_unsafe(draft.result):
            slopes = replace(plan, allow=allowing_in_place, only_checks=GRADIENT, modes=(), explore=False)
            result = self._examine(slopes, [*prepare()[1], *filter(None, [here])])
            draft = (
                draft.with_probed(result, GRADIENT)
                if result
                else draft.without(GRADIENT, "no worker can run the kernel")
            )
        return replace(draft.result, allowed=list(filter(draft.plan.allows, draft.result.allowed)))

    def _probes(self, draft: Draft, plan: OpPlan, prepare: Prepare) -> OpResult | str:
        key = draft.kernel, plan.allow, plan.modes, plan.explore
        # A fault that the test has shown may need that test's own sizes.
        if key in self._probed and not draft.is_about_failure and not draft.result.defect:
            return self._probed[key]
        call, routes = prepare()
        found = self._examine(plan, routes) or f"the kernel {call.why_no_copy}"
        self._probed.setdefault(key, _for_other_tests(found))
        return found

    def _examine(self, plan: OpPlan, routes: Sequence[Route]) -> OpResult | None:
        result = None
        for route in routes:
            result = route.examine(plan, lambda early: None)
            if result.verdict != "error":
                break
        return result


def _for_other_tests(found: OpResult | str) -> OpResult | str:
    if isinstance(found, str):
        return found
    note = "The memory, repeatability and contract probes ran once for this kernel, on another test's inputs."
    return replace(found, notes=[note], seconds=0.0)


def _is_unsafe(result: OpResult) -> bool:
    return any(found.defect and found.rule not in IN_PLACE for found in result.findings)
