"""Puts the findings of all ranks in order, and gives the first its fix."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from gradcheck_cli.checks.intent import if_intended, to_allow
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.catalog import entry_for, precedence
from gradcheck_cli.results.model import Finding, Fix, OpResult
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.scan.journal import (
    allows,
    kind_of,
)

_MOST_OF_A_KIND = 3  # lines at which one op has the same fault
Ranked = tuple[int | None, Finding]


def merged_across_ranks(found: Iterable[Ranked]) -> list[Finding]:
    """Returns one of each finding, the earliest, with the ranks that have it."""
    alike: dict[object, list[Ranked]] = {}
    for rank, finding in sorted(found, key=lambda entry: entry[1].step or 0):
        alike.setdefault(kind_of(finding), []).append((rank, finding))
    merged = []
    for entries in alike.values():
        first, ranks = entries[0][1], sorted({rank for rank, _ in entries if rank is not None})
        said = [f"Seen on {'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks))}."] if ranks else []
        merged.append(replace(first, evidence=[*first.evidence, *said]))
    kinds = [kind_of(finding)[:-1] for finding in merged]
    return [finding for at, finding in enumerate(merged) if kinds[:at].count(kinds[at]) < _MOST_OF_A_KIND]


def ordered_result(
    name: str,
    findings: list[Finding],
    allow: Sequence[str],
    op: str | None = None,
    fixes: Sequence[tuple[Finding, Fix | None]] = (),
) -> OpResult:
    """Returns the findings in order, with the first one's fix. `decide` gives it its verdict."""
    allowed = [found for found in findings if allows(allow, found, op)]
    findings = [found for found in findings if found not in allowed]
    if any(found.defect for found in findings):
        findings = [found for found in findings if found.defect is not False or not op]
    findings.sort(key=lambda found: precedence(found.verdict, found.cause))
    fix = None
    for first in findings[:1]:
        offered = (
            fix for found, fix in fixes if (found.verdict, found.cause) == (first.verdict, first.cause)
        )
        fix = next(offered, None) or Fix(entry_for(first.verdict, first.cause).remedy)
        if advice := first.conditions.get("advice"):
            fix = Fix(" ".join(filter(None, [advice, _if_intended(first, op)])))
    return OpResult(name, "pass", None, False, findings, fix=fix, allowed=allowed)


def _if_intended(found: Finding, op: str | None) -> str | None:
    if name := op or _common_path(found.conditions.get("names", [])):
        return if_intended(OpPlan(name, OpSource(), way_in="scan"), found)
    return found.rule and f"If it is on purpose, {to_allow('scan', found.rule)}."


def _common_path(names: Sequence[str]) -> str:
    """Returns the module that holds all these parameters."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def steps_in_words(numbers: Collection[int]) -> str:
    return f"{'steps' if len(numbers) > 1 else 'step'} {listed([str(each) for each in sorted(numbers)])}"
