"""The derivative check's requests to a worker, and the evidence that comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradcheck_cli.checks.facts import OracleSource, Suspect, WiderForward
from gradcheck_cli.isolation.messages import ConventionUse, Place, Point, Request
from gradcheck_cli.results.model import ErrorMap, Finding, StepCurve
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import allowed_error


@dataclass(frozen=True)
class FindWiderForward(Request[WiderForward]):
    """Asks which precision the op computes in, and whether a float64 version gives the same outputs."""

    needs_first_call = False
    harms_only_native_code = True

    point: Point
    wider: bool = True  # False asks for the precision alone
    intrusive: bool = True  # try float64 and a dispatch mode, which an op may not survive


@dataclass(frozen=True)
class ErrorPattern:
    """What the wrong entries of one input have in common. "thin" is many small errors that add up."""

    kind: Literal["zero", "sign", "factor", "conjugate", "flat", "tie", "thin", "other"]
    factor: float | None = None  # the backward's value over the true one, where one number fits
    bad: int | None = None  # how many elements of the input are wrong; None if only some were looked at
    of: int | None = None
    border: bool = False  # they all lie on the edge of the last two axes
    scope: Literal["all", "elements", "terms"] = "all"  # the whole gradient, some elements, or terms of those


@dataclass(frozen=True)
class Direction:
    """Whole inputs moved at once, in a way that keeps equal elements equal."""

    kind: Literal["shift", "scale"]  # to x + t, or to x (1 + t)
    inputs: tuple[str, ...]
    all_outputs: bool = False  # the slope is that of the sum of the absolute outputs, and not of one output


@dataclass(frozen=True)
class FaultyNode:
    """The node of autograd's graph at which an error arises."""

    name: str
    backward_at: str | None  # "file:line", where that is the user's Python
    called_at: str | None
    alone: bool  # the op has no other node


@dataclass(frozen=True)
class Discrepancy:
    """A Jacobian entry at which the backward differs from the forward's finite-difference slope."""

    place: Place
    value: float  # of the input element
    coordinate: int  # that element's index among all inputs' real numbers
    output: int
    analytic: float  # what the backward gives
    slope: float  # what finite differences give
    bar: float  # the error bar (±) on `slope`
    scale: float  # the size of the entries around it, which errors are relative to
    proven: float  # the relative error that neither noise nor the backward's own rounding accounts for
    format: Format  # whose rounding is allowed for
    step: float = 0.0  # of a finite difference that shows the error
    isolated: bool = False  # wrong at this very input value, and right all around it
    direction: Direction | None = None  # if set, the figures are sums over the inputs that it moves

    # How it was measured
    wider: OracleSource | None = None  # the float64 forward that gave the slope, if the op's own did not
    moved: float = 0.0  # it was found after moving off a kink, by this share of each input
    in_float64: bool = False  # it was found in the op's float64 run, which gives the same gradient

    # Clues to its cause
    pattern: ErrorPattern = ErrorPattern("other")
    node: FaultyNode | None = None
    graph_is_cut: bool = False  # autograd has no path from this output back to any input
    backward_is_random: bool = False
    surrogate: bool = False  # the forward is flat in this input, or hands it on unchanged
    curve: StepCurve | None = None
    input_map: ErrorMap | None = None
    jacobian_map: ErrorMap | None = None

    def exceeds(self, max_error: float) -> bool:
        """Whether the proven error is more than the user and rounding allow."""
        return self.proven > allowed_error(self.format, max_error)


@dataclass(frozen=True)
class InputResult:
    """What finite differences say of one input's gradient, on one seed."""

    place: Place
    largest_entry: float  # of this input's part of the Jacobian
    uncertainty: float  # the error that the error bars could hide, relative to `largest_entry`
    is_zero: bool = False  # the gradient is zero everywhere, and `uncertainty` is then absolute
    resolution: float | None = None  # the smallest planted relative error that was caught, where measured
    error: Discrepancy | None = None  # one that is proven, and more than is allowed
    in_doubt: bool = False  # some entry disagrees, with neither a proof nor an innocent reason
    small_entry: float = 0.0  # whole Jacobians only: the size of entry that nine elements in ten reach
    single_entry: float | None = None  # projections only: the relative error that one entry alone could hide


@dataclass(frozen=True)
class Derivative:
    """The reply for one seed."""

    seed: int
    inputs: tuple[InputResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    empty: tuple[str, ...] = ()  # inputs whose Jacobian has no entries


@dataclass(frozen=True)
class MeasureDerivative(Request[Derivative]):
    """Asks to compare the backward with finite differences of the forward."""

    may_batch = True

    point: Point
    max_error: float
    wider_forward: WiderForward
    failing_eps: float | None = None  # of the user's own test, to mark on the chart of error against step
    projected: bool = False  # check random projections of the Jacobian, in place of every entry
    with_resolution: bool = True  # also measure how small an error would have been caught
    suspects: tuple[Suspect, ...] = ()


@dataclass(frozen=True)
class ConventionsFound:
    """The conventions that the op relies on, and that can be held fixed without changing its results."""

    operators: tuple[ConventionUse, ...] = ()  # such as cholesky's, which takes its matrix for symmetric
    stops: dict[str, ConventionUse] = field(default_factory=dict)  # for each input, its weightiest detach
    rounding: ConventionUse | None = None  # where the op rounds to whole numbers
    misused: tuple[ConventionUse, ...] = ()  # operators that need a symmetric matrix, and never get one


@dataclass(frozen=True)
class FindConventions(Request[ConventionsFound]):
    point: Point
    inputs: tuple[str, ...]  # whose gradients look wrong
