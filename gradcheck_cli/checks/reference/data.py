"""Evidence on whether an op agrees with its reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.isolation.messages import Place, Point, Request
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import Format

IN_REFERENCE = "reference"  # the last line of a request's journal while the reference, and not the op, runs
IN_OP = "op"

# Why a disagreement proves nothing against the op.
Doubt = Literal[
    "like-native",  # the reference gives the same when it runs in the op's dtype
    "control",  # it then leaves the bars about as far as the op does, so the bars are wrong
    "torch-sum",  # it comes from torch's own indexing, which sums in 16 bits, and not from custom code
    "no-rerun",  # the op's own rounding may explain it, and the op could not be run again to see
    "constant",  # 16-bit steps on an input without a gradient explain it
]


@dataclass(frozen=True)
class ResultReading:
    """One output or gradient."""

    name: str  # such as "output" or "gradient of x"
    place: Place | None  # the input, for a gradient
    format: Format  # whose error bars it was held to
    disagreement: Finding | None
    undefined: int  # entries at which the reference gives no number
    own_noise: bool  # it is inside its bars only with the op's own, measured rounding
    relative_error: float = 0.0  # the error summed over all entries, relative to their summed size
    native_relative_error: float = 0.0  # the same of the reference in the op's dtype
    resolution: float | None = None  # a steady relative error that would have shown; None if all is zero
    on_jumps: int = 0  # entries that are off, where rounding makes the reference jump too
    is_part: bool = False  # one output alone got a cotangent


@dataclass(frozen=True)
class Compared:
    """One seed's results. As a fact, it says that nothing was proven against the op on that seed."""

    format: Format
    readings: Sequence[ResultReading]
    step_bits: int  # to which the error bars round each step
    not_pulled_alone: Sequence[str] = ()  # small outputs, for which the op raised an error
    lacking: Sequence[str] = ()  # the op's outputs that the reference does not have
    surplus: int = 0  # outputs that only the reference has
    detached: Sequence[Finding] = ()  # on outputs that carry a gradient only in the reference
    reference_draws: bool = False  # random numbers


@dataclass(frozen=True)
class Compare(Request[Compared | Finding]):
    """The reply is a finding if nothing can be compared."""

    point: Point
    max_error: float
    arithmetic: Arithmetic
    step_bits: int | None = None  # from an earlier seed
    skip_confirmation: bool = False  # the op is convicted already, so a disagreement needs no proof


@dataclass(frozen=True)
class CheckReference(Request[Finding | None]):
    """Whether the reference's gradient is the derivative of its own forward."""

    point: Point
    max_error: float
    skipped: tuple[str | None, ...] = ()  # inputs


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
