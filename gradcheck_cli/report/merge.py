"""Joins the reports of shards, or of separate runs, into one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path

from gradcheck_cli.report.document import Report
from gradcheck_cli.results.model import OpResult, Run

_SHOWN = 5


def obstacles(files: Sequence[tuple[Path, Report]]) -> list[str]:
    """Returns why the reports do not add up to one whole run."""
    return [*_duplicate_ops(files), *_missing_shards([report for _, report in files])]


def merge(reports: Sequence[Report]) -> Run:
    return Run(_environment(reports), _ops(reports), any(report.run.interrupted for report in reports))


def _duplicate_ops(files: Sequence[tuple[Path, Report]]) -> Iterator[str]:
    first_seen: dict[str, Path] = {}
    for path, report in files:
        names = [op.name for op in report.run.ops]
        if repeated := [name for name in names if name in first_seen]:
            more = f", as are {len(repeated) - 1} more" if len(repeated) > 1 else ""
            yield f"{path}: duplicate op {repeated[0]!r} is already in {first_seen[repeated[0]]}{more}"
        first_seen = dict.fromkeys(names, path) | first_seen


def _missing_shards(reports: Sequence[Report]) -> Iterator[str]:
    shards = [report.shard for report in reports if report.shard]
    for count in sorted({shard.count for shard in shards}):
        present = {shard.index for shard in shards if shard.count == count}
        absent = (f"{index}/{count}" for index in range(1, count + 1) if index not in present)
        if named := list(islice(absent, _SHOWN)):
            unnamed = count - len(present) - len(named)
            more = f" and {unnamed} more" if unnamed else ""
            yield f"missing shard {', '.join(named)}{more}: give the report of every shard"


def _environment(reports: Sequence[Report]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    # An empty shard measured nothing, so its machine is no part of the result.
    for report in [report for report in reports if report.run.ops] or reports:
        for key, value in report.run.environment.items():
            values.setdefault(key, []).append(value)
    return {key: "; ".join(dict.fromkeys(seen)) for key, seen in values.items()}


def _ops(reports: Sequence[Report]) -> list[OpResult]:
    """All ops: those of shards in the order of their spec, then those of whole runs in the order given."""
    shards = sorted((report.shard.index, at) for at, report in enumerate(reports) if report.shard)
    turns = zip_longest(*(reports[at].run.ops for _, at in shards))
    dealt = [op for turn in turns for op in turn if op is not None]
    return dealt + [op for report in reports if not report.shard for op in report.run.ops]
