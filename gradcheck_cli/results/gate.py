"""Turns results and the user's policy into an exit code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import ExitCode, OpResult, Run, label
from gradcheck_cli.results.quoting import closest, unknown


class Standing(Enum):
    """How one op counts towards the exit code."""

    FAILED = "failed"
    UNSETTLED = "unsettled"
    OK = "ok"
    SKIPPED = "skipped"


def expect_met(op: OpResult) -> bool | None:
    """Whether the op got the verdict in its `expect`. None where it has none, or was skipped."""
    if op.expect is None or op.verdict == "skipped":
        return None
    return op.expect in _names(op)


@dataclass(frozen=True)
class Gate:
    fail_on: frozenset[str] = frozenset()  # each a verdict or verdict/cause

    @classmethod
    def parse(cls, lists: Iterable[str]) -> Gate:
        """Reads `--fail-on` lists. Raises ValueError for a name that is not known."""
        names = (name.strip().lower() for text in lists for name in text.split(","))
        return cls(frozenset(meant for name in names if name for meant in _expand(name)))

    def objection(self, op: OpResult) -> str | None:
        """Why the op fails the gate, if it does."""
        met = expect_met(op)
        if met is not None:
            return None if met else "expect not met"
        if op.defect:
            return "defect"
        return "in --fail-on" if self.fail_on & _names(op) else None

    def standing(self, op: OpResult) -> Standing:
        if self.objection(op):
            return Standing.FAILED
        if op.verdict == "skipped":
            return Standing.SKIPPED
        if op.verdict in ("error", "inconclusive") and not expect_met(op):
            return Standing.UNSETTLED
        return Standing.OK

    def exit_code(self, run: Run, *, is_shard: bool = False) -> ExitCode:
        if run.interrupted:
            return ExitCode.INTERRUPTED
        if is_shard and not run.ops:
            return ExitCode.OK  # There were more shards than ops, and the others hold them all.
        standings = {self.standing(op) for op in run.ops}
        if Standing.FAILED in standings:
            return ExitCode.FAILED
        if Standing.UNSETTLED in standings or Standing.OK not in standings:
            return ExitCode.UNSETTLED
        return ExitCode.OK


def _names(op: OpResult) -> set[str]:
    return {op.verdict, label(op)}


def _expand(name: str) -> set[str]:
    """Returns the verdicts and causes that a word of `--fail-on` stands for."""
    if name == "any":
        return {verdict for verdict in catalog.VERDICTS if verdict not in ("pass", "skipped")}
    if name in catalog.VERDICTS:
        return {name}
    if entries := catalog.lookup(name):
        return {entry.label for entry in entries}
    verdicts = ["any", *catalog.VERDICTS]
    meant = closest(name, [*verdicts, *(entry.label for entry in catalog.ENTRIES)])
    raise ValueError(unknown("verdict or verdict/cause", name, verdicts, meant))
