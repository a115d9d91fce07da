"""Which rule a piece of in-place work breaks, and which trials fail through that alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.in_place.data import InPlaceWork, Overwrite
from gradcheck_cli.isolation.messages import Failure, Point, Spread
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Status, Trial
from gradcheck_cli.results.phrases import number, percent

NO_AUTOGRAD_GRAD = Obligation(
    "autograd.grad",
    Status.REFUSED,
    "the backward fills .grad itself or refuses it, so all checks called backward() and read .grad",
)
_PASSES_ON_COPIES = "It passes when the op is given fresh copies."


def needs_writable_inputs(failure: Failure) -> bool:
    """Whether autograd stopped an in-place op only because its input is a leaf."""
    return failure.stage == "forward" and bool(
        re.search(r"leaf Variable that requires grad", failure.message)
    )


def _overwriting(point: Point, found: Overwrite) -> Finding:
    evidence = [f"Its values changed by up to {number(found.size, 2)} during the {found.stage}."]
    if found.place is None:
        summary = "The backward overwrites grad_output, which autograd may share with other nodes."
        return finding("wrong-gradient", "contract", summary, evidence, point, rule="overwrites-cotangent")
    summary = f"The {found.stage} overwrites its input {found.place.name}."
    return finding(
        "wrong-gradient", "contract", summary, evidence, point, found.place, rule="overwrites-input"
    )


def broken_rules(point: Point, work: InPlaceWork) -> list[Finding]:
    findings = [_overwriting(point, found) for found in work.overwrites]
    spread = work.second_backward
    # A backward that overwrites its input differs the second time, and the overwriting is the fault.
    if isinstance(spread, Spread) and not any(o.place and o.stage == "backward" for o in work.overwrites):
        whose = f"the gradient of {spread.place.name}" if spread.place else "a gradient"
        how = (
            f"differs by {percent(spread.relative)} of its size"
            if spread.size < float("inf")
            else "is not finite"
        )
        findings.append(
            finding(
                "nondeterminism",
                "state",
                "A second backward through the same graph gives another gradient.",
                [f"Then {whose} {how}.", "Calls that each stand alone agree."],
                point,
                spread.place,
                rule="single-backward",
                conditions={"limit": spread.format.allowance},
            )
        )
    return findings


def with_excuses(bare: Sequence[Trial], on_copies: Sequence[Trial]) -> list[Trial]:
    """Returns stock's own trials. Those that fail only because the op works in place say so."""
    return [
        replace(own, detail=" ".join(filter(None, (_PASSES_ON_COPIES, own.detail))), passes_on_copies=True)
        if own.outcome not in ("pass", "too-large") and other.outcome == "pass"
        else own
        for own, other in zip(bare, on_copies, strict=False)
    ]


def fails_by_design(result: OpResult) -> bool:
    """Whether stock's check fails only through in-place work, an allowed rule or a convention."""
    in_place = any(trial.passes_on_copies for trial in result.trials)
    wrapped = any(f.conditions.get("shielded") or f.conditions.get("conventions") for f in result.findings)
    fills_grad = any(each.what.split()[0] == NO_AUTOGRAD_GRAD.what for each in result.unchecked)
    allowed = any(found.rule in ("surrogate", "stop-gradient") for found in result.allowed)
    return in_place or wrapped or fills_grad or allowed
