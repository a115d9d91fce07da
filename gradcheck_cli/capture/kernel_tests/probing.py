"""Adds to a kernel's comparison the checks that need workers. It imports no torch.

Those are memory, repeatability and contract, once for each kernel, and finite differences where no plain
version confirms the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradcheck_cli.capture.call_log import KernelDraft, Record
from gradcheck_cli.capture.routes import Route
from gradcheck_cli.checks.contract.check import CONTRACT
from gradcheck_cli.checks.derivative.check import DERIVATIVE
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.checks.repeatability.check import REPEATABILITY
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.decision import decide, is_unearned, settle
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Status

_SAFETY = (MEMORY.name, REPEATABILITY.name, CONTRACT.name)
_GRADIENT = (DERIVATIVE.name,)
_ON_ANOTHER_TEST = (
    "Memory, repeatability and autograd's rules were checked once for this kernel, on another test's inputs."
)

Checked = OpResult | str  # a result, or why the kernel could not be checked


class KernelProbes:
    def __init__(self, routes_to: Callable[[Record], Sequence[Route]]) -> None:
        self._routes_to = routes_to
        self._known: dict[object, Checked] = {}  # by kernel and options

    def complete(
        self, draft: KernelDraft, record: Callable[[], Record], here: Route | None = None
    ) -> OpResult:
        """Returns the kernel's whole result. `record` is called only if a worker needs the kernel.

        `here` is the test's own process, which gets only finite differences, and as the last resort.
        """
        plan, result = replace(draft.plan.started(), settings=(), repeats=1), draft.result
        lenient = replace(plan, allow=(*plan.allow, *IN_PLACE))
        if draft.needs_probes:
            checked = self._check_safety(draft, plan if draft.in_place_counts else lenient, record)
            result = _merged(draft, result, checked, _SAFETY)
        is_unsafe = any(found.defect and found.rule not in IN_PLACE for found in result.findings)
        if draft.needs_gradient and not is_unsafe:
            gradient = replace(lenient, only_checks=_GRADIENT, modes=(), explore=False)
            routes = [*self._routes_to(record()), *filter(None, [here])]
            checked = _examine(gradient, routes) or "no worker process can run the kernel"
            result = _merged(draft, result, checked, _GRADIENT)
        return replace(result, allowed=list(filter(draft.plan.allows, result.allowed)))

    def _check_safety(self, draft: KernelDraft, plan: OpPlan, record: Callable[[], Record]) -> Checked:
        key = draft.kernel, plan.allow, plan.modes, plan.explore
        # A fault that the test has shown may need that test's own sizes.
        if key in self._known and not draft.is_about_failure and not draft.result.defect:
            known = self._known[key]
            return known if isinstance(known, str) else replace(known, notes=[_ON_ANOTHER_TEST], seconds=0.0)
        # Modes and exploring build on a gradient that the worker has confirmed, so they take every check.
        plan = replace(plan, only_checks=None if plan.modes or plan.explore else _SAFETY)
        checked = _examine(plan, self._routes_to(record())) or f"the kernel {record().call.why_no_copy}"
        self._known.setdefault(key, checked)
        return checked


def _examine(plan: OpPlan, routes: Sequence[Route]) -> OpResult | None:
    """Returns the result of the first route on which the kernel runs, or else of the last."""
    result = None
    for route in routes:
        result = route.examine(plan, lambda early: None)
        if result.verdict != "error":
            break
    return result


def _merged(draft: KernelDraft, own: OpResult, checked: Checked, subjects: tuple[str, ...]) -> OpResult:
    """Returns the test's own result with what the checks of these subjects found."""
    if isinstance(checked, OpResult) and checked.verdict == "error":
        why = next(iter(checked.findings[0].evidence), checked.findings[0].summary).removesuffix(".")
        checked = f"the kernel did not run outside the test: {why}"
    if isinstance(checked, str):
        # A safety check that cannot apply is only listed. The gradient must have been checked.
        status = Status.FAILED if subjects == _GRADIENT else Status.NOT_APPLICABLE
        return decide(own, [Obligation(subject, status, checked) for subject in subjects])
    theirs = [found for found in checked.findings if not is_unearned(found) and found.defect is not False]
    theirs = [found for found in theirs if draft.in_place_counts or found.rule not in IN_PLACE]
    findings = settle(_with_cause_of_varying(own.findings, theirs))
    if draft.is_about_failure and not any(map(_makes_results_vary, findings)):
        findings += filter(_makes_results_vary, checked.findings)  # harmless, but a lead
    is_theirs = bool(findings) and findings[0].summary in {found.summary for found in theirs}
    merged = replace(
        own,
        findings=findings,
        fix=checked.fix if is_theirs else own.fix,
        notes=list(dict.fromkeys([*own.notes, *checked.notes])),
        checked=list(dict.fromkeys([*checked.checked, *own.checked])),
        unchecked=[*own.unchecked, *checked.unchecked],
        allowed=settle([*own.allowed, *checked.allowed]),
        resolution=max(filter(None, (own.resolution, checked.resolution)), default=None),
        seconds=round(own.seconds + checked.seconds, 2),
    )
    decided = decide(merged)
    return decided if decided.defect is False else replace(decided, resolution=None)


def _makes_results_vary(found: Finding) -> bool:
    return found.verdict in ("memory", "nondeterminism")


def _with_cause_of_varying(own: list[Finding], theirs: list[Finding]) -> list[Finding]:
    """Returns both lists. A finding that only says how often results vary joins the one that says why."""
    if not any(map(_makes_results_vary, theirs)):
        return [*theirs, *own]
    rates = [found.conditions["rate"] for found in own if "rate" in found.conditions]
    return [
        *(replace(f, evidence=[*rates, *f.evidence]) if _makes_results_vary(f) else f for f in theirs),
        *(found for found in own if "rate" not in found.conditions),
    ]
