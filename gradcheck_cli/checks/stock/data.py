"""The user's own check, and how much room a setting has to spare."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.isolation.messages import Place, Point, Request
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import StepCurve, TrialOutcome
from gradcheck_cli.rounding.formats import Format

HEADROOM = 10  # a fix's tolerances stand this far above the worst error seen


@dataclass(frozen=True)
class TrialResult:
    outcome: TrialOutcome
    detail: str | None = None


def read_stock_error(message: str) -> TrialResult:
    """Returns what a GradcheckError's message says of its trial."""
    claim = message.strip().partition("\n")[0].rstrip(",")[:600]
    if "not reentrant" in claim:
        return TrialResult("not-reentrant")
    is_mismatch = "mismatch for output" in claim or "expected to be zero" in claim
    # Stock comes to forward mode only once the backward has passed.
    return TrialResult("mismatch" if is_mismatch and "forward mode" not in claim else "other-check", claim)


@dataclass(frozen=True)
class RunStock(Request[TrialResult]):
    point: Point
    setting: Setting
    slice_first: bool = False  # the op is random, so a few of its inputs will most likely fail the trial


# What the elements that sparse inputs do not store get: nothing, the gradient that they get when they are
# stored as zeros, or some other.
Unstored = Literal["nothing", "as-stored", "other"]


@dataclass(frozen=True)
class ReadUnstored(Request[Unstored | None]):
    """None if stock's `masked` can make no difference."""

    point: Point


@dataclass(frozen=True)
class TakesUndefined(Request[bool]):
    """Whether stock's check of undefined cotangents can run. It raises on a sparse gradient."""

    point: Point


@dataclass(frozen=True)
class Masking:
    """The `masked` that fits the op on one seed."""

    point: Point  # has that `masked`
    unstored: Unstored | None = None
    mends: bool = False  # a trial that fails as the user wrote it passes here


@dataclass(frozen=True)
class RunPrintedCall(Request[bool]):
    """Whether the code of a fix passes, on the op as its user calls it and this point's inputs."""

    may_batch = True  # in the search for kinks to keep clear of

    point: Point
    code: str


@dataclass(frozen=True)
class RepeatsUnder(Request[bool]):
    """Whether the function `pinned`, which this code defines, gives the same outputs on each call."""

    point: Point
    code: str


@dataclass(frozen=True)
class JudgeTrials(Request[tuple[TrialResult | None, ...]]):
    """What stock would say for each setting, from one measurement. None is a call that stock must make."""

    may_batch = True

    point: Point
    settings: tuple[Setting, ...]
    repeats_exactly: bool = True  # the backward is known to repeat bit for bit


@dataclass(frozen=True)
class TryCudaGraph(Request[bool]):
    """Whether a CUDA graph is the best way to batch the op. A failed capture can spoil the worker."""

    needs_first_call = False

    point: Point
    repeats_exactly: bool = True

    def leaves_worker_fit(self, reply: bool) -> bool:
        return reply


@dataclass(frozen=True)
class Anatomy:
    """The worst entry of a failing trial, with its error taken apart along the step."""

    point: Point
    setting: Setting
    place: Place
    coordinate: int
    output: int
    value: float
    analytic: float
    numerical: float
    mean_slope: float  # the backward, averaged over the step
    scale: float
    noise: float  # the most that rounding can add to the difference quotient
    sigma: float
    vanished: bool = False  # x - eps and x + eps round to one number
    bend: tuple[float, float, float] | None = None  # its offset, and the slopes on either side
    jump: tuple[float, float] | None = None  # its offset and height
    stray: bool = False  # the backward at the point is unlike any slope around it
    steep: bool = False  # the forward rises between two samples, but smoothly


@dataclass(frozen=True)
class MeasureStepCurve(Request[StepCurve | None]):
    """Asked for apart, since a finding shows one of many anatomies."""

    only_illustrates = True

    point: Point
    anatomy: Anatomy


@dataclass(frozen=True)
class DissectFailures(Request[tuple[Anatomy, ...]]):
    may_batch = True

    point: Point
    failed: tuple[Setting, ...]
    quantises: bool  # see `Arithmetic`


@dataclass(frozen=True)
class Margin:
    """How much room one eps and rtol leave on one seed."""

    eps: float
    rtol: float
    error: float  # the worst error beyond a tenth of rtol: atol must cover this
    is_steady: bool  # that error is the gradient's own and not the test's
    # For each planted error, the atol under which it is caught in every input. Empty where the gradient is
    # zero, as on a seed whose dropout drops everything.
    planted: dict[float, float]
    spread: float | None  # between two analytic Jacobians, if sums reorder
    largest: float  # Jacobian entry


@dataclass(frozen=True)
class MeasureMargins(Request[list[Margin]]):
    may_batch = True

    point: Point
    steps: Sequence[float]
    rtols: Sequence[float]
    rounding: Format
    max_error: float
    repeats_exactly: bool
    sketch: bool  # where the Jacobian is taken in blocks, a few of its rows will do
