"""Evidence on whether the gradient is right, and on why the user's own test disagrees with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.evidence.base import Place, Point, Request
from gradcheck_cli.evidence.repeat import Spread
from gradcheck_cli.formats import Format
from gradcheck_cli.model import ErrorMap, StepCurve
from gradcheck_cli.plan import Setting

Witness = Literal["float64", "reference"]


@dataclass(frozen=True)
class Arithmetic:
    """The narrowest arithmetic in the op."""

    format: Format
    how: Literal["declared", "cast", "tf32", "noise"] = "declared"  # how it showed itself
    where: str | None = None
    peak: float = 1.0  # the largest number seen inside the op
    quantises: bool = False  # it rounds to whole numbers itself, so a coarse staircase in it is not noise


@dataclass(frozen=True)
class Witnesses:
    arithmetic: Arithmetic
    best: Witness | None  # a more precise forward that matches the op's within its noise
    runs_wider: bool  # the op itself computes the same function in float64
    reference_gap: float | None = None  # set if the reference's forward is not the op's


@dataclass(frozen=True)
class FindWitnesses(Request[Witnesses]):
    needs_first_call = False

    point: Point
    intrusive: bool = True  # try float64 and a dispatch mode, which an op may not survive
    gentle: bool = False


@dataclass(frozen=True)
class Pattern:
    """What the wrong entries of one input have in common."""

    kind: Literal["zero", "sign", "factor", "conjugate", "flat", "other"]
    factor: float | None = None
    bad: int | None = None  # elements of the input; None where only some were looked at
    of: int | None = None
    border: bool = False


@dataclass(frozen=True)
class Discrepancy:
    """One Jacobian entry at which the backward and the forward's slope differ, looked at closely."""

    place: Place
    value: float  # of the input element
    coordinate: int  # among all inputs' real numbers
    output: int
    analytic: float
    slope: float
    bar: float
    scale: float  # the input's largest Jacobian entry
    proven: float  # the error that neither noise nor the backward's own rounding accounts for, over `scale`
    format: Format
    witness: Witness | None = None
    isolated: bool = False  # wrong at this very point, and right all around it
    moved: bool = False  # found after moving off a kink
    severed: bool = False  # autograd has no path from this output back to any input
    in_float64: bool = False  # proven in the op's float64 run, which gives the same gradient
    pattern: Pattern | None = None
    curve: StepCurve | None = None
    input_map: ErrorMap | None = None
    jacobian_map: ErrorMap | None = None

    def exceeds(self, max_error: float) -> bool:
        return self.proven > max(max_error, self.format.allowance)


@dataclass(frozen=True)
class InputReading:
    place: Place
    scale: float
    resolution: float  # a relative error of this size in any entry would have shown
    zero: bool = False  # the gradient is zero everywhere, and `resolution` is absolute
    single_entry: float | None = None  # projections only: `resolution` is then for an error in all entries
    discrepancy: Discrepancy | None = None  # the worst that was looked at closely
    doubts: int = 0  # elements that disagree, and that no close look has settled either way

    def conviction(self, max_error: float) -> Discrepancy | None:
        return self.discrepancy if self.discrepancy and self.discrepancy.exceeds(max_error) else None


@dataclass(frozen=True)
class NonFinite:
    place: Place
    value: float
    analytic: float
    slope: float | None  # None if the forward's own slope is unbounded there
    count: int


@dataclass(frozen=True)
class Anatomy:
    """The worst entry of a failing trial, with its error taken apart along the step."""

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

    point: Point
    anatomy: Anatomy
    gentle: bool


@dataclass(frozen=True)
class Derivative:
    forward_finite: bool = True
    readings: tuple[InputReading, ...] = ()
    non_finite: NonFinite | None = None
    anatomies: tuple[Anatomy, ...] = ()
    witness: Witness | None = None
    unrepeatable: Spread | None = None  # between two backward calls for one row of the Jacobian


@dataclass(frozen=True)
class MeasureDerivative(Request[Derivative]):
    point: Point
    max_error: float
    witnesses: Witnesses
    failed: tuple[Setting, ...] = ()  # trials to take apart
    projected: bool = False  # the Jacobian is too large to form
    batched: bool = True
    gentle: bool = False  # keep steps short, for an op that dies outside its domain
