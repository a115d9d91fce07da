"""What every format renders: a run, the gate that judges it, and which part of a suite it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gradcheck_cli.results.baseline import Unmatched
from gradcheck_cli.results.gate import Gate
from gradcheck_cli.results.model import ExitCode, OpResult, Run
from gradcheck_cli.results.phrases import at_most
from gradcheck_cli.system.environment import installed_environment

T = TypeVar("T")

_MOST_LISTED = 20


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.index <= self.count:
            raise ValueError(f"shard {self} does not exist: shards count from 1 to N")

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def select(self, items: Sequence[T]) -> list[T]:
        """Deals the items out in turn, since neighbours in a spec tend to cost alike."""
        return list(items[self.index - 1 :: self.count])


@dataclass(frozen=True)
class Report:
    run: Run
    gate: Gate = field(default_factory=Gate)
    shard: Shard | None = None
    unmatched: Unmatched | None = None  # under a baseline
    verbose: bool = False  # for the formats that have a brief form

    @property
    def exit_code(self) -> ExitCode:
        return self.gate.exit_code(self.run, is_shard=self.shard is not None)

    def unmatched_lists(self) -> list[tuple[str, list[str]]]:
        """Returns the baseline's entries that did not occur, as titles with their lines."""
        if self.unmatched is None:
            return []
        lists = {"In the baseline, but no longer found:": self.unmatched.no_longer_found}
        if not self.shard:  # whose baseline mostly holds the other shards' ops
            lists["In the baseline, but not checked in this run:"] = self.unmatched.not_checked
        return [
            (title, at_most(list(map(str, entries)), _MOST_LISTED))
            for title, entries in lists.items()
            if entries
        ]


def run_from_results(ops: list[OpResult], *, interrupted: bool) -> Run:
    """Returns a run of these ops, for where no session is left to describe the machine."""
    environment = installed_environment()
    if devices := sorted({op.device for op in ops if op.device}):
        environment["device"] = "; ".join(devices)
    return Run(environment, ops, interrupted)
