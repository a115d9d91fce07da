"""What a test's own process found out about a kernel, and what the probes in workers then add. No torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradcheck_cli.checks.contract.check import CONTRACT
from gradcheck_cli.checks.derivative.check import DERIVATIVE
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.checks.repeatability.check import REPEATABILITY
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.decision import decide, is_unearned, settle
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Status

PROBES = (MEMORY.name, REPEATABILITY.name, CONTRACT.name)
GRADIENT = (DERIVATIVE.name,)


@dataclass(frozen=True)
class Draft:
    result: OpResult
    plan: OpPlan
    is_about_failure: bool  # the test failed of comparing this kernel's results
    kernel: str  # equal for the same kernels on the same device
    needs_probes: bool
    needs_gradient: bool  # no plain side vouches for it, so finite differences must
    minds_in_place: (
        bool  # work in place counts; in a failing test, only if it changed what the other side got
    )

    def with_probed(self, probed: OpResult, subjects: tuple[str, ...]) -> Draft:
        """Adds what the checks of these subjects found."""
        own = self.result
        if probed.verdict == "error":
            why = next(iter(probed.findings[0].evidence), probed.findings[0].summary).removesuffix(".")
            return self.without(subjects, f"the kernel did not run outside the test: {why}")
        theirs = [
            found
            for found in probed.findings
            if not is_unearned(found) and found.defect is not False and self._counts(found)
        ]
        findings = settle([*_with_rate(theirs, own.findings), *_besides(own.findings, theirs)])
        if self.is_about_failure and not any(map(_explains_unsteadiness, findings)):
            findings += filter(_explains_unsteadiness, probed.findings)  # harmless, but a lead
        is_theirs = bool(findings) and findings[0].summary in {found.summary for found in theirs}
        merged = replace(
            own,
            findings=findings,
            fix=probed.fix if is_theirs else own.fix,
            notes=list(dict.fromkeys([*own.notes, *probed.notes])),
            checked=list(dict.fromkeys([*probed.checked, *own.checked])),
            unchecked=[*own.unchecked, *probed.unchecked],
            allowed=settle([*own.allowed, *probed.allowed]),
            resolution=max(filter(None, (own.resolution, probed.resolution)), default=None),
            seconds=round(own.seconds + probed.seconds, 2),
        )
        decided = decide(merged)
        return replace(self, result=decided if decided.defect is False else replace(decided, resolution=None))

    def without(self, subjects: tuple[str, ...], why: str) -> Draft:
        """A probe that cannot apply is only listed. The gradient must have been checked."""
        owed = [
            Obligation(s, Status.FAILED if s in GRADIENT else Status.NOT_APPLICABLE, why) for s in subjects
        ]
        return replace(self, result=decide(self.result, owed))

    def _counts(self, found: Finding) -> bool:
        return self.minds_in_place or found.rule not in IN_PLACE


def _explains_unsteadiness(found: Finding) -> bool:
    return found.verdict in ("memory", "nondeterminism")


def _with_rate(theirs: list[Finding], own: list[Finding]) -> list[Finding]:
    rates = [found.conditions["rate"] for found in own if "rate" in found.conditions]
    return [replace(f, evidence=[*f.evidence, *rates]) if _explains_unsteadiness(f) else f for f in theirs]


def _besides(own: list[Finding], theirs: list[Finding]) -> list[Finding]:
    """Leaves out what only says that the results vary, once the probes have said why."""
    is_explained = any(map(_explains_unsteadiness, theirs))
    return [found for found in own if not (is_explained and "rate" in found.conditions)]
