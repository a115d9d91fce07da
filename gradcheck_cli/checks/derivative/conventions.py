"""Judges a gradient that looks wrong again, as the derivative of what autograd really differentiates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Examination, Outcome
from gradcheck_cli.checks.derivative.data import ConventionsFound, FindConventions, Measured
from gradcheck_cli.checks.facts import HeldTo, Rerun
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Convention, ConventionUse, Failure, Point
from gradcheck_cli.results.model import Finding, Fix

STOP_GRADIENT: Convention = "stop-gradient"
# What the operator does, and how to write a test that keeps to it.
_WORDS: dict[str, tuple[str, str]] = {
    "symmetric": (
        "reads one triangle of its matrix, and defines its gradient for symmetric steps only",
        "Build the matrix as (a + a.mH) / 2 inside the checked function.",
    ),
    "triangular": (
        "reads one triangle of its factor, and leaves the gradient of the other undefined",
        "Apply tril() or triu() to the factor inside the checked function.",
    ),
    "phase": (
        "defines its vectors only up to a phase or a sign",
        "Check a result that does not depend on that, such as the vectors' abs().",
    ),
    "steps": (
        "makes jumps so small and so many that differences take them for a slope",
        "Check in float64, with a step far shorter than the distance between two jumps.",
    ),
    "padding": (
        "gives the row at padding_idx no gradient, though it reads that row",
        "Check on indices without padding_idx, or detach that row inside the checked function.",
    ),
}


def _named(use: ConventionUse) -> str:
    return f"{use.operator} at {use.location}" if use.location else use.operator


def _wrong_inputs(outcome: Outcome) -> set[str]:
    wrong = (f for f in outcome.findings if f.verdict == "wrong-gradient" and f.cause != "non-finite")
    return {found.input for found in wrong if found.input}


def _keeping(point: Point, *kinds: Convention) -> Point:
    # A batch would be recorded as the first call's values.
    conventions = tuple(dict.fromkeys((*point.wrappers.conventions, *kinds)))
    return point.wrapped(conventions=conventions).unbatched()


def _with_evidence(outcome: Outcome, lines: Sequence[str]) -> Outcome:
    return replace(outcome, findings=[replace(f, evidence=[*lines, *f.evidence]) for f in outcome.findings])


def _as_stop_gradient(exam: Examination, found: Finding, stop: ConventionUse) -> Finding:
    held = f"It is right if the value that passes through {stop.operator} is a constant."
    stopped = replace(found, rule=STOP_GRADIENT, location=stop.location, evidence=[held, *found.evidence])
    # A straight-through estimator written with detach breaks both rules, and either may be allowed.
    is_surrogate = found.rule == "surrogate" and not exam.plan.allows(stopped)
    return replace(stopped, rule="surrogate") if is_surrogate else stopped


def _merge_with_constant_run(
    exam: Examination, conventions: ConventionsFound, normal: Outcome, constant: Outcome
) -> Outcome | None:
    """Merges the normal measurement with one in which every detached value was held constant.

    A gradient that is right in the second gets the rule `stop-gradient`. Returns None if the second measured
    nothing, or neither cleared nor confirmed any error.
    """
    readings = [r for fact in constant.facts if isinstance(fact, Measured) for r in fact.derivative.readings]
    cleared = {r.place.name for r in readings if not r.doubts} - {other.input for other in constant.findings}
    explained = [
        _as_stop_gradient(exam, wrong, conventions.stops[wrong.input])
        for wrong in normal.findings
        if wrong.input in conventions.stops and wrong.input in cleared
    ]
    lines = ["It is wrong even with every detached value held constant."]
    still_wrong = _with_evidence(constant, lines).findings
    if not readings or not (explained or still_wrong):
        return None
    decided = {each.input for each in (*explained, *still_wrong)}
    # Where the second measurement was inconclusive, the first one's finding stands.
    undecided = [wrong for wrong in normal.findings if wrong.input not in decided]
    return replace(constant, findings=[*still_wrong, *undecided, *explained])  # the gravest first


def judge_within_conventions(
    exam: Examination, outcome: Outcome, measure: Callable[[Point], Outcome]
) -> Outcome:
    """Returns what is left of a seed's outcome within torch's conventions, with detached values held."""
    wrong = tuple(sorted(_wrong_inputs(outcome)))
    point = outcome.adapted(exam.point)
    if not (wrong or point.wrappers.conventions):
        return outcome
    found = exam.workers.ask(FindConventions(point, wrong))
    if isinstance(found, Failure):
        return outcome
    adapt = outcome.adapt
    if found.kept:
        point = _keeping(point, *(use.kind for use in found.kept))
        lines = [
            f"It is wrong even within the convention by which {use.operator} defines its gradient."
            for use in found.kept[:1]
        ]
        outcome = _with_evidence(measure(point), lines)
    uses, between_jumps = found.kept, _keeping(point, "steps") if found.steps else point
    if found.steps and _wrong_inputs(outcome):
        smooth = measure(between_jumps)
        if smooth.facts and _wrong_inputs(smooth) < _wrong_inputs(outcome):
            outcome, point, uses = smooth, between_jumps, (*uses, found.steps)
    if found.stops and _wrong_inputs(outcome):
        stopped = _keeping(between_jumps, STOP_GRADIENT)
        if merged := _merge_with_constant_run(exam, found, outcome, measure(stopped)):
            outcome, point = merged, stopped
    misuse = [
        f"{_named(use)} gets a matrix that is not symmetric, and its gradient holds only for symmetric ones."
        for use in found.misused[:1]
    ]
    facts = [*outcome.facts, HeldTo(point, uses)] if point.wrappers.conventions else outcome.facts
    return replace(_with_evidence(outcome, misuse), facts=facts, adapt=adapt or outcome.adapt)


def _convention_finding(held: HeldTo) -> Finding:
    """Returns why a trial fails, for a gradient that was confirmed within these conventions."""
    uses = list({use.kind: use for use in held.uses}.values())
    claims = [f"Torch's {_named(use)} {_WORDS[use.kind][0]}." for use in uses]
    if all(use.kind == "steps" for use in uses):
        cause, confirmed = "kink", "Between the jumps, the gradient is confirmed."
    else:
        cause, confirmed = (
            "convention",
            "Your test's steps break that convention. Within it, the gradient is right.",
        )
    return finding(
        "precision",
        cause,
        claims[0],
        [*claims[1:], confirmed],
        held.point,
        location=uses[0].location,
        conditions={"kinds": [use.kind for use in uses]},
    )


def explain_conventions(exam: Examination) -> Outcome:
    """Returns the convention that trials fail through, or a note on one that only the probes needed."""
    held = [each for each in exam.facts(HeldTo) if each.uses]
    rerun = {each.seed for each in exam.facts(Rerun) if each.within_conventions}
    if failing := [each for each in held if each.point.seed in rerun]:
        return Outcome([_convention_finding(failing[0])])
    return Outcome(
        notes=[
            f"{_convention_finding(each).summary} The gradient was checked within that convention."
            for each in held[:1]
        ]
    )


def convention_fix(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    found = next((found for found in findings if found.cause == "convention"), None)
    if found is None or findings[0].defect is not False:
        return None
    steps = " ".join(_WORDS[kind][1] for kind in found.conditions["kinds"])
    return Fix(f"{steps} Or test with gradcheck_cli.assert_gradients, which keeps to the convention for you.")
