"""Groups similar calls, so that a loop gives few results. A failure is skipped only beside a defect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gradcheck_cli.capture.call_log import Record
from gradcheck_cli.results.model import OpResult

DiagnoseEach = Callable[[list[Record]], Iterable[OpResult]]

ALL_UP_TO = 5
MOST_SAMPLED = 10


def diagnose_in_groups(records: Sequence[Record], diagnose_each: DiagnoseEach) -> list[OpResult]:
    """Returns results for a sample of each group of calls.

    A group is the calls that come from one stack, reach the same code and end in the same way.
    """
    groups: dict[object, list[Record]] = {}
    for record in records:
        groups.setdefault((record.call.kind, record.ending and record.ending.outcome), []).append(record)
    results: dict[int, OpResult] = {}  # by position

    def diagnose(wanted: Iterable[Record]) -> None:
        new = sorted((r for r in wanted if r.position not in results), key=lambda record: record.position)
        results.update(zip((record.position for record in new), diagnose_each(new), strict=True))

    def shows_defect(group: list[Record]) -> bool:
        return any(results[record.position].defect for record in group if record.position in results)

    diagnose(record for group in groups.values() for record in _sample(group))
    diagnose(r for group in groups.values() if _failed(group) and not shows_defect(group) for r in group)
    shown = {position: op for group in groups.values() for position, op in _folded(group, results).items()}
    return [shown[position] for position in sorted(shown)]


def _failed(group: list[Record]) -> bool:
    return group[0].ending is None or group[0].ending.failed


def _sample(group: list[Record]) -> list[Record]:
    """Returns the calls to diagnose first: the largest, and an even spread of distinct variants."""
    if len(group) <= ALL_UP_TO:
        return group
    group = [record for record in group if record.can_be_diagnosed] or group
    variants = {record.call.variant: record for record in reversed(group)}
    firsts = sorted(variants.values(), key=lambda record: record.position)
    spread = {step * (len(firsts) - 1) // (MOST_SAMPLED - 2) for step in range(MOST_SAMPLED - 1)}
    picked = [max(group, key=lambda record: record.call.size), *(firsts[index] for index in spread)]
    return list({record.position: record for record in picked}.values())


def _folded(group: list[Record], results: dict[int, OpResult]) -> dict[int, OpResult]:
    """Returns a group's results by position. In a long one, the first with each verdict stands for all."""
    diagnosed = {record.position: results[record.position] for record in group if record.position in results}
    if len(group) <= ALL_UP_TO:
        return diagnosed
    alike: dict[object, list[int]] = {}
    for position, result in diagnosed.items():
        alike.setdefault((result.verdict, result.cause), []).append(position)
    folded = {}
    for first, *others in alike.values():
        note = (
            f"This line made {len(group)} such calls that {'failed' if _failed(group) else 'passed'}. "
            f"Of the {len(diagnosed)} that were diagnosed, {1 + len(others)} got this verdict."
        )
        seconds = round(sum(diagnosed[position].seconds for position in (first, *others)), 2)
        folded[first] = replace(diagnosed[first], notes=[*diagnosed[first].notes, note], seconds=seconds)
    return folded
