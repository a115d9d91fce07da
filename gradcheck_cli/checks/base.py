"""What a check is, what it is told, and what it returns."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

from gradcheck_cli.checks.facts import Rerun, Survey, Varies
from gradcheck_cli.checks.intent import is_surrogate
from gradcheck_cli.checks.script import Experiment, ScriptTask
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.isolation.op_workers import Workers
from gradcheck_cli.plans.plan import Engine, OpPlan, Setting
from gradcheck_cli.results.model import Finding, Fix, Obligation, Trial

Fact = TypeVar("Fact")

_PROBED_SEEDS = 10


class Premise(Enum):
    """Something that a check takes for granted, and that an earlier one may disprove."""

    CALLABLE = auto()  # the op loads, takes these inputs and returns
    RUNS = auto()  # in both directions, on tensors that the probes take
    SAFE_MEMORY = auto()  # a plain call stays inside its tensors
    HAS_JACOBIAN = auto()  # its backward is one linear map, the same on each call
    REPEATS = auto()  # equal calls give equal results, up to rounding
    UNREFUTED = auto()  # no seed has shown that map to be wrong


class Schedule(Enum):
    ALONE = auto()
    BESIDE_PREVIOUS = auto()  # on a GPU, where each mostly waits; it needs nothing from that one
    EACH_SEED = auto()  # neighbouring such checks take a seed in turn in one worker, and share its Jacobians
    SEED_AFTER_SEED = auto()  # each seed builds on what the earlier ones returned


@dataclass(frozen=True)
class Scope:
    seeds: Sequence[int]
    settings: Sequence[Setting]  # none, where only the probes are wanted
    thorough: bool = True  # False in a search, which spares fresh processes and names no tensor


@dataclass(frozen=True)
class Outcome:
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    facts: Sequence[object] = ()  # for later checks, which ask for them by type
    disproves: Set[Premise] = frozenset()
    adapt: Callable[[Point], Point] | None = None  # changes how later checks call the op
    trials: Sequence[Trial] = ()
    allowed: Sequence[Finding] = ()  # the session moves here the findings whose rule the plan allows
    resolution: float | None = None
    obligations: Sequence[Obligation] = ()  # above all, each thing that it did not examine
    finished: bool = True  # False if the check could not examine the op, and has an obligation that says why

    def adapted(self, point: Point) -> Point:
        return self.adapt(point) if self.adapt else point


@dataclass(frozen=True)
class Examination:
    """One op at one order, dtype and choice of parameters, with all that the checks so far have returned."""

    plan: OpPlan
    workers: Workers
    device: str
    engine: Engine
    scope: Scope
    point: Point  # at the first seed that runs, or at the seed in hand
    outcomes: tuple[Outcome, ...] = ()
    disproved: frozenset[Premise] = frozenset()

    def after(self, outcome: Outcome) -> Examination:
        return replace(
            self,
            point=outcome.adapted(self.point),
            outcomes=(*self.outcomes, outcome),
            disproved=self.disproved.union(outcome.disproves),
        )

    def facts(self, kind: type[Fact]) -> list[Fact]:
        return [fact for outcome in self.outcomes for fact in outcome.facts if isinstance(fact, kind)]

    def fact(self, kind: type[Fact]) -> Fact:
        """Returns the latest. A check lists the kinds that it is sure to find in `needs`."""
        return self.facts(kind)[-1]

    def at(self, seed: int) -> Point:
        return replace(self.point, seed=seed)

    def probed_points(self, most: int = _PROBED_SEEDS) -> list[Point]:
        """Returns the first few seeds' points, for a check that need not see them all."""
        seeds = [seed for seed in self.scope.seeds if seed >= self.point.seed]
        return list(map(self.at, seeds[: 1 if self.is_large else most]))

    @property
    def is_large(self) -> bool:
        """Whether its Jacobian is too large to measure, so that each call counts."""
        return any(survey.cost.method == "projections" for survey in self.facts(Survey))

    @property
    def is_random(self) -> bool:
        return Varies.RANDOMLY in self.facts(Varies)

    @property
    def repeats_exactly(self) -> bool:
        """Whether equal calls agree bit for bit, once the generators are pinned."""
        return Varies.BY_REORDERING not in self.facts(Varies)

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def findings(self) -> list[Finding]:
        return [finding for outcome in self.outcomes for finding in outcome.findings]

    @property
    def allowed(self) -> list[Finding]:
        return [finding for outcome in self.outcomes for finding in outcome.allowed]

    @property
    def obligations(self) -> list[Obligation]:
        return [obligation for outcome in self.outcomes for obligation in outcome.obligations]

    @property
    def notes(self) -> list[str]:
        return [note for outcome in self.outcomes for note in outcome.notes]

    @property
    def trials(self) -> list[Trial]:
        return [trial for outcome in self.outcomes for trial in outcome.trials]

    @property
    def failed_trials(self) -> list[Trial]:
        """The failures of stock gradcheck that need a reason. An allowed surrogate is reason enough."""
        if self.point.by_reference or any(map(is_surrogate, self.allowed)):
            return []
        reruns = {rerun.seed: rerun.trials for rerun in self.facts(Rerun)}
        trials = [trial for trial in self.trials if trial.seed not in reruns and not trial.passes_on_copies]
        trials += [trial for rerun in reruns.values() for trial in rerun]
        return [trial for trial in trials if trial.outcome in ("mismatch", "not-reentrant")]

    @property
    def resolution(self) -> float | None:
        return max((o.resolution for o in self.outcomes if o.resolution is not None), default=None)


@dataclass(frozen=True)
class Check:
    """A row of the table. It runs if it is wanted, its premises stand, its facts are known and it applies.

    `refine`, `fix` and `recommend` are offered each op's result in turn, and return None to pass it on.
    """

    name: str  # as the progress line shows it
    run: Callable[[Examination], Outcome]
    assumes: Set[Premise] = frozenset()
    needs: Sequence[type] = ()  # kinds of fact
    applies: Callable[[Examination], bool] = lambda exam: True
    schedule: Schedule = Schedule.ALONE
    refine: Callable[[Finding, Sequence[Examination]], Finding | None] | None = None  # adds costly detail
    fix: Callable[[Sequence[Finding], Sequence[Examination]], Fix | None] | None = None
    experiment: Callable[[ScriptTask], list[Experiment]] | None = None  # for the first finding's script
    recommend: Callable[[Sequence[Examination]], Fix | None] | None = None  # for an op with no finding
    is_wanted: Callable[[Examination], bool] = lambda exam: True  # by the plan; if not, it cannot be cut
    seeks_crashes: bool = False  # so one is its result, where it stops any other check
    runs_trials: bool = False  # those that are cut are reported as not run
    explains_trials: bool = False  # no harmless verdict stands if it is cut while trials fail

    def is_meaningful(self, exam: Examination) -> bool:
        return exam.disproved.isdisjoint(self.assumes)

    def is_due(self, exam: Examination) -> bool:
        return (
            self.is_wanted(exam)
            and self.is_meaningful(exam)
            and all(map(exam.facts, self.needs))
            and self.applies(exam)
        )

    def probes(self) -> Sequence[Callable[..., Any]]:
        """Returns the functions that answer its folder's requests. They import torch, so only workers ask."""
        folder = self.run.__module__.rpartition(".")[0]
        return tuple(importlib.import_module(f"{folder}.probes").PROBES)
