"""Measures a gradient that looks wrong again, as the derivative of what autograd really differentiates.

Autograd differs from the forward's true slope on purpose in a few ways, here called conventions. A detached
or rounded value counts as a constant, `cholesky` defines its gradient for symmetric changes only, and so on.
To "hold" a convention is to wrap the forward so that finite differences keep to it too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Examination, Outcome
from gradcheck_cli.checks.derivative.data import Derivative, FindConventions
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


def judge_within_conventions(
    exam: Examination, first: Outcome, measure: Callable[[Point], Outcome]
) -> Outcome:
    """Returns a seed's outcome, less the errors that go away when autograd's conventions are held.

    `first` is from the plain measurement, and `measure` makes another. Three kinds are held in turn: those of
    torch's operators, rounding to whole numbers, and detached values.
    """
    point, outcome = first.adapted(exam.point), first
    if not (_wrong_inputs(first) or point.wrappers.conventions):
        return first
    found = exam.workers.ask(FindConventions(point, tuple(sorted(_wrong_inputs(first)))))
    if isinstance(found, Failure):
        return first
    if uses := found.operators:
        point = _holding(point, *(use.kind for use in uses))
        line = f"It is wrong even within the convention by which {uses[0].operator} defines its gradient."
        outcome = _with_evidence(measure(point), line)
    between_jumps = _holding(point, "steps") if found.rounding else point
    if found.rounding and _wrong_inputs(outcome):
        smooth = measure(between_jumps)
        if smooth.facts and _wrong_inputs(smooth) < _wrong_inputs(outcome):  # it ran, and cleared an input
            outcome, point, uses = smooth, between_jumps, (*uses, found.rounding)
    if found.stops and _wrong_inputs(outcome):
        stopped = _holding(between_jumps, STOP_GRADIENT)
        if merged := _blame_stop_gradients(exam, found.stops, outcome, measure(stopped)):
            outcome, point = merged, stopped
    if found.misused:
        misuse = "gets a matrix that is not symmetric, and its gradient holds only for symmetric ones."
        outcome = _with_evidence(outcome, f"{_named(found.misused[0])} {misuse}")
    facts = [*outcome.facts, HeldTo(point, uses)] if point.wrappers.conventions else outcome.facts
    return replace(outcome, facts=facts, adapt=first.adapt or outcome.adapt)


def _named(use: ConventionUse) -> str:
    return f"{use.operator} at {use.location}" if use.location else use.operator


def _wrong_inputs(outcome: Outcome) -> set[str]:
    """Returns the names of the inputs whose gradient is finite but wrong. No convention explains a NaN."""
    wrong = (f for f in outcome.findings if f.verdict == "wrong-gradient" and f.cause != "non-finite")
    return {found.input for found in wrong if found.input}


def _holding(point: Point, *kinds: Convention) -> Point:
    """Returns the same inputs, with the op wrapped so that these conventions are held too.

    The wrapper records the values of its first call, which therefore must not be a vmap batch.
    """
    conventions = tuple(dict.fromkeys((*point.wrappers.conventions, *kinds)))
    return point.wrapped(conventions=conventions).unbatched()


def _with_evidence(outcome: Outcome, line: str) -> Outcome:
    """Returns the outcome with this line put first in the evidence of each of its findings."""
    return replace(outcome, findings=[replace(f, evidence=[line, *f.evidence]) for f in outcome.findings])


def _as_stop_gradient(exam: Examination, found: Finding, stop: ConventionUse) -> Finding:
    """Returns the finding with the rule that a user can allow, and with the line of the detach."""
    held = f"It is right if the value that passes through {stop.operator} is a constant."
    stopped = replace(found, rule=STOP_GRADIENT, location=stop.location, evidence=[held, *found.evidence])
    # A straight-through estimator written with detach breaks both rules, and either may be allowed.
    is_surrogate = found.rule == "surrogate" and not exam.plan.allows(stopped)
    return replace(stopped, rule="surrogate") if is_surrogate else stopped


def _blame_stop_gradients(
    exam: Examination, stops: dict[str, ConventionUse], normal: Outcome, constant: Outcome
) -> Outcome | None:
    """Merges the `normal` measurement with one in which every detached value was held `constant`.

    A gradient that is wrong in the first and right in the second is due to its detach in `stops`. Returns
    None if the second measured nothing, or neither cleared nor confirmed any error.
    """
    results = [result for fact in constant.facts if isinstance(fact, Derivative) for result in fact.inputs]
    cleared = {r.place.name for r in results if not r.in_doubt} - {f.input for f in constant.findings}
    explained = [
        _as_stop_gradient(exam, wrong, stops[wrong.input])
        for wrong in normal.findings
        if wrong.input in stops and wrong.input in cleared
    ]
    still_wrong = _with_evidence(
        constant, "It is wrong even with every detached value held constant."
    ).findings
    if not results or not (explained or still_wrong):
        return None
    decided = {each.input for each in (*explained, *still_wrong)}
    # Where the second measurement was inconclusive, the first one's finding stands.
    undecided = [wrong for wrong in normal.findings if wrong.input not in decided]
    return replace(constant, findings=[*still_wrong, *undecided, *explained])  # the gravest first


def _convention_finding(held: HeldTo) -> Finding:
    """Returns why gradcheck fails on a gradient that was confirmed with these conventions held."""
    uses = list({use.kind: use for use in held.uses}.values())
    summary, *others = (f"Torch's {_named(use)} {_WORDS[use.kind][0]}." for use in uses)
    cause, verdict = (
        "convention",
        "Your test's steps break that convention. Within it, the gradient is right.",
    )
    if all(use.kind == "steps" for use in uses):
        cause, verdict = "kink", "Between the jumps, the gradient is confirmed."
    return finding(
        "precision",
        cause,
        summary,
        [*others, verdict],
        held.point,
        location=uses[0].location,
        conditions={"kinds": [use.kind for use in uses]},
    )


def explain_conventions(exam: Examination) -> Outcome:
    """Names the convention that makes the user's gradcheck fail. If only we needed one, that is a note."""
    held = [each for each in exam.facts(HeldTo) if each.uses]
    failing_seeds = {each.seed for each in exam.facts(Rerun) if each.within_conventions}
    if failing := [each for each in held if each.point.seed in failing_seeds]:
        return Outcome([_convention_finding(failing[0])])
    if not held:
        return Outcome()
    summary = _convention_finding(held[0]).summary
    return Outcome(notes=[f"{summary} The gradient was checked within that convention."])


def convention_fix(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    """Returns how to write a test that keeps to the convention, unless the op has a graver finding."""
    found = next((found for found in findings if found.cause == "convention"), None)
    if found is None or findings[0].defect is not False:
        return None
    steps = " ".join(_WORDS[kind][1] for kind in found.conditions["kinds"])
    return Fix(f"{steps} Or test with gradcheck_cli.assert_gradients, which keeps to the convention for you.")
