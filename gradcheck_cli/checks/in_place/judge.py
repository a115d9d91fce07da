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
        remedy, rule = "Clone grad_output before any in-place operation on it.", "overwrites-cotangent"
    else:
        summary = f"The {found.stage} overwrites its input {found.place.name}."
        or_declare = ", or call ctx.mark_dirty on the input and return it" if found.stage == "forward" else ""
        remedy, rule = f"Write into a new tensor{or_declare}.", "overwrites-input"
    return finding(
        "wrong-gradient", "contract", summary, evidence, point, found.place, remedy=remedy, rule=rule
    )


def broken_rules(point: Point, work: InPlaceWork) -> list[Finding]:
    findings = [_overwriting(point, found) for found in work.overwrites]
    spread = work.second_backward
    # A backward that overwrites its input differs the second time, and the overwriting is the fault.
    if isinstance(spread, Spread) and not any(o.place and o.stage == "backward" for o in work.overwrites):
        whose = f"the gradient of {spread.place.name}" if spread.place else "a gradient"
        how = f"{percent(spread.relative)} off" if spread.size < float("inf") else "not finite"
        findings.append(
            finding(
                "nondeterminism",
                "state",
                "A second backward through the same graph gives another gradient.",
                [
                    f"The second time, {whose} is {how}.",
                    "With a new forward for each backward, the gradients agree.",
                ],
                point,
                spread.place,
                remedy="Leave what ctx holds unchanged in the backward, or raise an error on a second one.",
                rule="single-backward",
                conditions={"limit": spread.format.allowance},
            )
        )
    return findings
