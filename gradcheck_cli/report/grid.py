"""The trial grid: a row for each check, dtype, setting and parameter choice, and a mark for each seed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.report import wording
from gradcheck_cli.results.model import NOT_TRIED, OpResult, Trial, TrialOutcome
from gradcheck_cli.results.phrases import count, number

# From mildest to worst, each with its mark and its ASCII mark.
MARKS: dict[TrialOutcome, tuple[str, str]] = {
    "not-run": ("-", "-"),
    "pass": ("✓", "."),
    "too-large": ("L", "L"),
    "not-reentrant": ("R", "R"),
    "other-check": ("O", "O"),
    "mismatch": ("✗", "x"),
    "exception": ("E", "E"),
    "timeout": ("T", "T"),
    "crash": ("C", "C"),
}
_SELF_EVIDENT = ("check", "dtype", "params")


@dataclass(frozen=True)
class GridRow:
    labels: list[str]  # one for each of the grid's columns
    marks: list[TrialOutcome | None]  # None where the row has no trial at that seed
    failed: int
    total: int

    @property
    def tally(self) -> str:
        return f"{self.failed}/{self.total} fail" if self.failed else ""


@dataclass(frozen=True)
class TrialGrid:
    caption: str  # the device, and what else every trial has in common
    columns: list[str]  # what tells the rows apart
    rows: list[GridRow]
    seed_span: str  # the heading of the marks
    omitted: str  # what became of the rows that did not fit

    @property
    def legend(self) -> list[TrialOutcome]:
        """The outcomes whose marks need explaining: none where every trial passed."""
        shown = [outcome for outcome in MARKS if any(outcome in row.marks for row in self.rows)]
        return [] if shown == ["pass"] else shown


def arrange(op: OpResult, *, max_rows: int, max_marks: int) -> TrialGrid:
    """Lays out the trials of an op that has at least one."""
    with_settings = any(trial.check != "reference" for trial in op.trials)
    described = [_describe(trial, with_settings=with_settings) for trial in op.trials]
    columns = [key for key, value in described[0].items() if any(other[key] != value for other in described)]
    shared = [
        value if key in _SELF_EVIDENT else f"{key}={value}"
        for key, value in described[0].items()
        if key not in columns
    ]
    groups: dict[tuple[str, ...], list[Trial]] = {}
    for trial, labels in zip(op.trials, described, strict=True):
        groups.setdefault(tuple(labels[key] for key in columns), []).append(trial)

    seeds = sorted({trial.seed for trial in op.trials})
    seeds_per_mark = math.ceil(len(seeds) / max_marks)
    places = {seed: index // seeds_per_mark for index, seed in enumerate(seeds)}
    rows = [_row(list(labels), group, places) for labels, group in groups.items()]
    shown = _choose(rows, max_rows)
    caption = ", ".join(filter(None, (op.device, *shared)))
    return TrialGrid(caption, columns, shown, _seed_span(seeds, seeds_per_mark), _omission(rows, shown))


def _seed_span(seeds: list[int], seeds_per_mark: int) -> str:
    span = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]}-{seeds[-1]}"
    return span if seeds_per_mark == 1 else f"{span}, worst of each {seeds_per_mark}"


def _describe(trial: Trial, *, with_settings: bool) -> dict[str, str]:
    settings = {
        name: "-" if trial.check == "reference" else number(getattr(trial, name), 6) for name in SETTING_NAMES
    }
    return {
        "check": trial.check,
        "dtype": trial.dtype,
        **(settings if with_settings else {}),
        "params": wording.params(trial.params),
    }


def _row(labels: list[str], trials: list[Trial], places: dict[int, int]) -> GridRow:
    marks: list[TrialOutcome | None] = [None] * (max(places.values()) + 1)
    for trial in sorted(trials, key=lambda trial: list(MARKS).index(trial.outcome)):
        marks[places[trial.seed]] = trial.outcome
    failed = sum(trial.outcome not in ("pass", *NOT_TRIED) for trial in trials)
    return GridRow(labels, marks, failed, sum(trial.outcome != "not-run" for trial in trials))


def _choose(rows: list[GridRow], limit: int) -> list[GridRow]:
    """Up to `limit` rows: mostly failing ones, with some passing ones for contrast, in their own order."""
    failing = [index for index, row in enumerate(rows) if row.failed]
    passing = [index for index, row in enumerate(rows) if not row.failed]
    passing = _spread(passing, max(limit // 4, limit - len(failing)))
    return [rows[index] for index in sorted(passing + _spread(failing, limit - len(passing)))]


def _spread(items: list[int], limit: int) -> list[int]:
    if len(items) <= limit:
        return items
    return [items[place * (len(items) - 1) // max(limit - 1, 1)] for place in range(limit)]


def _omission(rows: list[GridRow], shown: list[GridRow]) -> str:
    if len(shown) == len(rows):
        return ""
    failing = sum(bool(row.failed) for row in rows) - sum(bool(row.failed) for row in shown)
    more = count(len(rows) - len(shown), "more row")
    return f"and {more}, {failing} with failures; --json has them all"
