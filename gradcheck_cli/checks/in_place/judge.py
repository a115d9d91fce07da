"""Which rule a piece of in-place work breaks."""

from __future__ import annotations

from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.in_place.data import InPlaceWork, Overwrite
from gradcheck_cli.isolation.messages import Point, Spread
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import number, percent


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
