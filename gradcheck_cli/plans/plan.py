"""What to check: the validated form that specs, watched calls and the Python API all reduce to."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from gradcheck_cli.results.model import Finding, Params, Trial, TrialCheck

Engine = Literal["fast", "stock"]
WayIn = Literal["spec", "api", "watch", "scan", "pytest"]


class OpSource:
    """Plain, picklable data from which a worker builds the op and its inputs; see `ops.load`."""

    @property
    def template(self) -> Path | None:
        """The socket of the process from which its workers must be forked, if not the fork server."""
        return None


@dataclass(frozen=True)
class Setting:
    """The tolerances of one stock check. The defaults are torch's."""

    eps: float = 1e-6
    atol: float = 1e-5
    rtol: float = 1e-3
    nondet_tol: float = 0.0

    @classmethod
    def of(cls, trial: Trial) -> Setting:
        return cls(trial.eps, trial.atol, trial.rtol, trial.nondet_tol)


SETTING_NAMES = tuple(member.name for member in fields(Setting))


@dataclass(frozen=True)
class ParamRange:
    """Whole numbers to search, both ends included."""

    low: int
    high: int


@dataclass(frozen=True)
class OpPlan:
    name: str
    source: OpSource
    device: str = "auto"
    dtypes: tuple[str, ...] = ("float64",)
    checks: tuple[TrialCheck, ...] = ("gradcheck",)
    settings: tuple[Setting, ...] = (Setting(),)
    masked: bool = False  # stock's option for sparse inputs
    seed: int = 0
    repeats: int = 10
    timeout: float = 120.0
    max_error: float = 1e-5
    sweeps: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # a fixed value is a sweep of one
    ranges: dict[str, ParamRange] = field(default_factory=dict)
    search_budget: int = 40  # parameter choices that a search may try before it shrinks
    expect: str | None = None
    reproduce: str = ""
    reproduce_case: str = ""  # a command that checks one explored case, once the case is appended
    declared_at: str | None = None
    skip_reason: str | None = None
    notes: tuple[str, ...] = ()
    has_reference: bool = False
    allow: tuple[str, ...] = ()  # rules that the op breaks on purpose, each as RULE or RULE:NAME
    way_in: WayIn = "spec"
    op_names: tuple[str, ...] = ()  # what RULE:NAME may call the op, if not `name`; advice prints the first
    surrogate: bool = False  # the gradient must be the reference's, and need not be the derivative
    only_checks: tuple[str, ...] | None = None  # such as "memory", where the others are made elsewhere
    explore: bool = False
    modes: tuple[str, ...] = ()
    budget: float | None = None  # seconds for the op's whole diagnosis
    deadline: float = math.inf  # when the budget ends, by `time.monotonic`; see `started`

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def started(self) -> OpPlan:
        """Returns the plan with its budget running. One that is already running goes on."""
        return replace(self, deadline=min(self.deadline, time.monotonic() + (self.budget or math.inf)))

    @property
    def is_held_to_reference(self) -> bool:
        """Whether the reference vouches for the gradient."""
        return "reference" in self.checks or self.surrogate

    def names_for(self, found: Finding) -> tuple[str, ...]:
        """Returns each NAME by which RULE:NAME means this finding: its input, or the watched op."""
        if self.way_in in ("spec", "api"):
            return (found.input,) if found.input else ()
        return self.op_names or (self.name,)

    def allows(self, found: Finding) -> bool:
        return is_allowed(found, self.allow, self.names_for(found))

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.repeats)

    def swept_choices(self) -> list[Params]:
        return list(every_choice(self.sweeps))


def every_choice(options: dict[str, tuple[Any, ...]]) -> Iterator[Params]:
    """Yields each way to pick one value for every name."""
    return (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()))


def is_allowed(found: Finding, allow: Collection[str], names: Sequence[str]) -> bool:
    """Whether `allow` sets the finding aside, by its rule alone or for one of these names.

    A name covers its parts too, as `batch` does `batch['x']`. `surrogate:NAME` declares a gradient intended,
    whatever its shape. It excuses no NaN, and no mode in which the op disagrees with itself.
    """
    rules = {found.rule} if found.rule else set()
    if not rules.isdisjoint(allow):
        return True
    if (found.verdict, found.cause, found.mode) == ("wrong-gradient", "value", None):
        rules.add("surrogate")
    allowed = [name for rule, _, name in (entry.partition(":") for entry in allow) if name and rule in rules]
    return any(name == own or name.startswith((f"{own}[", f"{own}.")) for own in allowed for name in names)
