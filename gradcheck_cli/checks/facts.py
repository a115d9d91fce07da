"""What one check finds out and a later one builds on. Checks meet here, and never import each other."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from gradcheck_cli.isolation.messages import ConventionUse, Failure, Point
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.plans.cost import Cost
from gradcheck_cli.results.model import Trial
from gradcheck_cli.rounding.formats import Format


@dataclass(frozen=True)
class Survey:
    seed: int
    cost: Cost
    differentiable: bool  # some output requires grad
    untracked: tuple[int, ...]  # floating outputs that do not
    dense: bool  # no nested, mkldnn or huge sparse tensors, which the probes do not take
    backward: Failure | None
    notes: tuple[str, ...]
    sizes: tuple[float, ...]  # of the numbers in each checked input
    fills_grad: bool  # the backward writes into an input's .grad itself
    sparse: bool  # some input, output or gradient is
    defined_at: str | None  # "file:line" of the op's autograd.Function, if it has exactly one


@dataclass(frozen=True)
class Rejection:
    """The op ran on no seed."""

    failure: Failure


OracleSource = Literal["float64", "reference"]  # the op itself run in float64, or the user's reference


@dataclass(frozen=True)
class Arithmetic:
    """The narrowest arithmetic in the op."""

    format: Format
    how: Literal["declared", "cast", "tf32", "noise"] = "declared"  # how it showed itself
    where: str | None = None
    peak: float = 1.0  # the largest number seen inside the op
    quantises: bool = False  # it rounds to whole numbers itself, so a coarse staircase in it is not noise


@dataclass(frozen=True)
class WiderForward:
    arithmetic: Arithmetic
    best: OracleSource | None  # a more precise forward that matches the op's within its noise
    runs_wider: bool  # the op itself computes the same function in float64
    reference_gap: float | None = None  # set if the reference's forward is not the op's


class Varies(Enum):
    """How the results of equal calls differ. An op that repeats bit for bit has none of these facts."""

    RANDOMLY = auto()  # it draws random numbers
    BY_REORDERING = auto()  # its sums change their order, and so their rounding
    BEYOND_ROUNDING = auto()  # and no generator accounts for that


@dataclass(frozen=True)
class Rerun:
    """One seed's trials, run again without a known obstacle. What still fails has another reason.

    That is on copies for an op that works in place, with the `masked` that fits, or within conventions.
    """

    seed: int
    trials: Sequence[Trial]
    within_conventions: bool = False


@dataclass(frozen=True)
class Suspect:
    """An entry at which a trial fails on the seed in hand."""

    coordinate: int
    output: int


@dataclass(frozen=True)
class HeldTo:
    """One seed's gradient was judged within the conventions of this point."""

    point: Point
    uses: tuple[ConventionUse, ...]  # by torch's operators


@dataclass(frozen=True)
class NeedsSlopes:
    """The reference's gradient is no derivative, so finite differences must judge the op after all."""


@dataclass(frozen=True)
class Confirmed:
    """The gradient is right, as far as the resolution goes."""

    seeds: Set[int] = frozenset()  # on which finite differences show that


@dataclass(frozen=True)
class Unexplained:
    """Failing trials for which neither rounding, curvature nor a kink was found."""

    trials: Sequence[Trial]


class DeviceTooSmall:
    """The case that the user named needs a larger GPU, or an emptier one."""


@dataclass(frozen=True)
class Variable:
    """What exploring can vary, in an op whose gradient is confirmed on the inputs as given."""

    shapes: tuple[tuple[int, ...], ...]  # of the tensors that are passed to the op
    others: tuple[Case, ...]  # hard values and frozen inputs
    configs: dict[str, list[str]]  # of each autotuned Triton kernel
