"""The trial grid: a row for each check, dtype, setting and parameter choice, and a mark for each seed."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradcheck_cli.plans.plan import SETTING_NAMES
from gradcheck_cli.report import wording
from gradcheck_cli.results.model import NOT_TRIED, OpResult, Trial, TrialOutcome
from gradcheck_cli.results.phrases import count, number

# From mildest to worst.
MARKS: dict[TrialOutcome, str] = {
    "not-run": "-",
    "pass": "✓",
    "too-large": "L",
    "not-reentrant": "R",
    "other-check": "O",
    "mismatch": "✗",
    "exception": "E",
    "timeout": "T",
    "crash": "C",
}
_SELF_EVIDENT = ("check", "dtype", "params")


class GridRow(NamedTuple):
    labels: tuple[str, ...]  # one for each of the grid's columns
    marks: list[TrialOutcome | None]  # None where the row has no trial at that seed
    failures: str  # such as "3/10 fail", if any did


class TrialGrid:
    """Lays out the trials of an op that has at least one."""

    def __init__(self, op: OpResult, *, max_rows: int, max_marks: int) -> None:
        with_settings = any(trial.check != "reference" for trial in op.trials)
        described = [_describe(trial, with_settings=with_settings) for trial in op.trials]
        common = {key: text for key, text in described[0].items() if all(d[key] == text for d in described)}
        self.columns = [key for key in described[0] if key not in common]
        shared = (text if key in _SELF_EVIDENT else f"{key}={text}" for key, text in common.items())
        self.caption = ", ".join(filter(None, (op.device, *shared)))

        seeds = sorted({trial.seed for trial in op.trials})
        per_mark = math.ceil(len(seeds) / max_marks)
        span = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]}-{seeds[-1]}"
        self.seed_span = span if per_mark == 1 else f"{span}, worst of each {per_mark}"

        groups: dict[tuple[str, ...], list[Trial]] = {}
        for trial, labels in zip(op.trials, described, strict=True):
            groups.setdefault(tuple(labels[key] for key in self.columns), []).append(trial)
        places = {seed: index // per_mark for index, seed in enumerate(seeds)}
        rows = [_row(labels, group, places) for labels, group in groups.items()]
        self.rows = _choose(rows, max_rows)
        left = [row for row in rows if row not in self.rows]
        more = f"and {count(len(left), 'more row')}, {sum(bool(row.failures) for row in left)} with failures"
        self.omitted = f"{more}; --json has them all" if left else ""

        shown = [outcome for outcome in MARKS if any(outcome in row.marks for row in self.rows)]
        self.legend = [] if shown == ["pass"] else shown  # the outcomes whose marks need explaining


def _describe(trial: Trial, *, with_settings: bool) -> dict[str, str]:
    settings = {
        name: "-" if trial.check == "reference" else number(getattr(trial, name), 6)
        for name in (SETTING_NAMES if with_settings else ())
    }
    return {"check": trial.check, "dtype": trial.dtype, **settings, "params": wording.params(trial.params)}


def _row(labels: tuple[str, ...], trials: list[Trial], places: dict[int, int]) -> GridRow:
    marks: list[TrialOutcome | None] = [None] * (max(places.values()) + 1)
    for trial in sorted(trials, key=lambda trial: list(MARKS).index(trial.outcome)):
        marks[places[trial.seed]] = trial.outcome
    failed = sum(trial.outcome not in ("pass", *NOT_TRIED) for trial in trials)
    total = sum(trial.outcome != "not-run" for trial in trials)
    return GridRow(labels, marks, f"{failed}/{total} fail" if failed else "")


def _choose(rows: list[GridRow], limit: int) -> list[GridRow]:
    """Up to `limit` rows: mostly failing ones, with some passing ones for contrast, in their own order."""
    failing = [index for index, row in enumerate(rows) if row.failures]
    passing = [index for index, row in enumerate(rows) if not row.failures]
    passing = _spread(passing, max(limit // 4, limit - len(failing)))
    return [rows[index] for index in sorted(passing + _spread(failing, limit - len(passing)))]


def _spread(items: list[int], limit: int) -> list[int]:
    if len(items) <= limit:
        return items
    return [items[place * (len(items) - 1) // max(limit - 1, 1)] for place in range(limit)]
