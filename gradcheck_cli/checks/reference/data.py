"""Evidence on whether an op agrees with its reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.isolation.messages import Failure, Place, Point, Request
from gradcheck_cli.results.model import ErrorMap
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, steady_limit

IN_REFERENCE = "reference"  # the last line of a request's journal while the reference, and not the op, runs
IN_OP = "op"

Kind = Literal["non-finite", "entries", "steady", "noisy", "total"]
# Why a disagreement proves nothing against the op.
Doubt = Literal[
    "like-native",  # the reference gives the same when it runs in the op's dtype
    "control",  # it then leaves the bars about as far as the op does, so the bars are wrong
    "torch-sum",  # it comes from torch's own indexing, which sums in 16 bits, and not from custom code
    "no-rerun",  # the op's own rounding may explain it, and the op could not be run again to see
]


def shared_error_limit(rounding: Format, max_error: float) -> float:
    """An 8-bit format holds no constants, whose rounding is what the usual limit allows for."""
    return min(steady_limit(rounding, max_error), max(max_error, BEYOND_ROUNDING))


@dataclass(frozen=True)
class Span:
    """The indices along one axis at which errors lie."""

    axis: int
    first: int
    last: int
    step: int = 1


@dataclass(frozen=True)
class Region:
    shape: tuple[int, ...]
    wrong: int  # entries
    spans: tuple[Span, ...]  # for the axes on which they are confined
    entries: tuple[tuple[int, ...], ...] = ()  # all of them, if they are few
    error_map: ErrorMap | None = None


@dataclass(frozen=True)
class Disagreement:
    kind: Kind
    region: Region
    element: list[int]  # the worst
    given: float
    truth: float
    bound: float
    amount: float = 0.0  # steady: the shared relative error; noisy: the noise over a plain version's
    factor: float | None = None  # set if the region is the truth times a constant
    error: float | None = None  # the worst relative error; None if it is not finite
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Output:
    name: str
    position: int  # among those that get a cotangent
    boost: float  # the factor on its cotangent


@dataclass(frozen=True)
class Detached:
    """An output that carries no gradient in the op, and does in the reference."""

    output: str
    place: Place  # the first input that it depends on


@dataclass(frozen=True)
class ResultReading:
    """One output or gradient."""

    name: str  # such as "output" or "gradient of x"
    place: Place | None  # the input, for a gradient
    format: Format  # whose error bars it was held to
    disagreement: Disagreement | None = None
    relative_error: float = 0.0  # the error summed over all entries, relative to their summed size
    native_relative_error: float = 0.0  # the same of the reference in the op's dtype
    resolution: float | None = None  # a steady relative error that would have shown; None if all is zero
    on_jumps: int = 0  # entries that are off, where rounding makes the reference jump too
    undefined: int = 0  # entries at which the reference gives no number
    through: Output | None = None  # set if that output alone got a cotangent
    own_noise: bool = False  # it is inside its bars only with the op's own, measured rounding


@dataclass(frozen=True)
class Compared:
    format: Format
    readings: tuple[ResultReading, ...] = ()
    misfit: str | None = None  # how the outputs' shapes differ
    lacking: tuple[str, ...] = ()  # the op's outputs that the reference does not have
    surplus: int = 0  # outputs that only the reference has
    detached: tuple[Detached, ...] = ()
    not_pulled_alone: tuple[str, ...] = ()  # small outputs, for which the op raised an error
    reference_failure: Failure | None = None
    reference_draws: bool = False  # random numbers
    step_bits: int | None = None


@dataclass(frozen=True)
class Compare(Request[Compared]):
    point: Point
    max_error: float
    arithmetic: Arithmetic
    step_bits: int | None = None  # from an earlier seed
    skip_confirmation: bool = False  # the op is convicted already, so a disagreement needs no proof


@dataclass(frozen=True)
class NotADerivative:
    place: Place
    analytic: float
    slope: float


@dataclass(frozen=True)
class CheckReference(Request[NotADerivative | None]):
    """Whether the reference's gradient is the derivative of its own forward."""

    point: Point
    max_error: float
    skipped: tuple[str, ...] = ()  # inputs


@dataclass(frozen=True)
class Need:
    """What assert_close needs for one tensor on one seed."""

    name: str
    format: Format
    largest: float
    atols: dict[float, float]  # by rtol
    dtypes: tuple[str, str]  # of the reference's tensor, and the one in which the two are compared
    passed: bool = False  # at the tolerance that was tried
    detects: float | None = None


@dataclass(frozen=True)
class Needs:
    dtype: str  # in which the reference ran
    tensors: tuple[Need, ...]


@dataclass(frozen=True)
class TryTolerances(Request[Needs]):
    point: Point
    tolerances: dict[str, tuple[float, float]]  # rtol and atol by tensor; none, to measure only
