"""Evidence on whether the gradient is right."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradcheck_cli.checks.facts import Suspect, WiderForward, Witness
from gradcheck_cli.isolation.messages import ConventionUse, Place, Point, Request, Spread
from gradcheck_cli.results.model import ErrorMap, StepCurve
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import allowed_error


@dataclass(frozen=True)
class FindWiderForward(Request[WiderForward]):
    needs_first_call = False
    harms_only_native_code = True

    point: Point
    wider: bool = True  # seek a more precise forward too
    intrusive: bool = True  # try float64 and a dispatch mode, which an op may not survive


@dataclass(frozen=True)
class ErrorPattern:
    """What the wrong entries of one input have in common."""

    kind: Literal["zero", "sign", "factor", "conjugate", "flat", "tie", "thin", "other"]
    factor: float | None = None
    bad: int | None = None  # elements of the input; None where only some were looked at
    of: int | None = None
    border: bool = False
    scope: Literal["all", "elements", "terms"] = "all"  # the whole gradient, some elements, or terms of those


@dataclass(frozen=True)
class Direction:
    """Whole inputs moved at once, in a way that keeps their ties."""

    kind: Literal["shift", "scale"]  # to x + t, or to x (1 + t)
    inputs: tuple[str, ...]
    all_outputs: bool = False  # the slope is that of the outputs' summed sizes, and not of one output


@dataclass(frozen=True)
class FaultyNode:
    """The node of autograd's graph at which an error arises."""

    name: str
    backward_at: str | None  # "file:line", where that is the user's Python
    called_at: str | None
    alone: bool  # the op has no other node


@dataclass(frozen=True)
class Discrepancy:
    """One Jacobian entry at which the backward and the forward's slope differ, and what is proven of it."""

    place: Place
    value: float  # of the input element
    coordinate: int  # among all inputs' real numbers
    output: int
    analytic: float  # what the backward gives
    slope: float  # what finite differences give
    bar: float  # the ± on that
    scale: float  # the size of the entries around it
    proven: float  # the error that neither noise nor the backward's own rounding accounts for, over `scale`
    format: Format  # whose rounding is allowed for
    witness: Witness | None = None  # the float64 forward that gave the slope, if the op's own did not
    isolated: bool = False  # wrong at this very point, and right all around it
    residue: bool = False  # it should be zero, and is far too small to matter
    may_be_jumps: bool = False  # no line is short enough to tell, so nothing is proven
    moved: float = 0.0  # it was found after moving off a kink, by this share of each input
    severed: bool = False  # autograd has no path from this output back to any input
    in_float64: bool = False  # proven in the op's float64 run, which gives the same gradient
    direction: Direction | None = None  # the figures are then sums over the inputs that it moves
    node: FaultyNode | None = None
    backward_draws: bool = False  # random numbers
    surrogate: bool = False  # the forward is flat in this input, or hands it on unchanged
    pattern: ErrorPattern | None = None
    curve: StepCurve | None = None
    input_map: ErrorMap | None = None
    jacobian_map: ErrorMap | None = None
    step: float = 0.0  # of a finite difference that resolves the slope

    def exceeds(self, max_error: float) -> bool:
        """Whether the proven error is more than the user and rounding allow."""
        return self.proven > allowed_error(self.format, max_error)


@dataclass(frozen=True)
class InputReading:
    """What the probe found out about one input's gradient."""

    place: Place
    scale: float  # its largest entry
    uncertainty: float  # of nearly every element's slopes, over `scale`
    zero: bool = False  # the gradient is zero everywhere, and `uncertainty` is absolute
    resolution: float | None = None  # a gradient that is off by this share would be found, where measured
    least: float = 0.0  # the size that nearly every element's largest entry reaches, where measured
    single_entry: float | None = None  # projections only: `uncertainty` is then for an error in all entries
    discrepancy: Discrepancy | None = None  # the worst that was put to the proof
    doubts: int = 0  # elements that disagree, with neither a proof nor an innocent reason

    def proven_error(self, max_error: float) -> Discrepancy | None:
        """Returns the discrepancy if it is a defect."""
        return self.discrepancy if self.discrepancy and self.discrepancy.exceeds(max_error) else None


@dataclass(frozen=True)
class NonFinite:
    """An element whose gradient is NaN or infinite, though the forward is finite."""

    place: Place
    value: float
    analytic: float
    slope: float | None  # None if the forward's own slope is unbounded there
    count: int  # among all the gradients
    extent: float  # the share of this input's elements
    node: FaultyNode | None = None


@dataclass(frozen=True)
class Derivative:
    """The probe's reply for one seed."""

    forward_finite: bool = True
    readings: tuple[InputReading, ...] = ()
    empty: tuple[str, ...] = ()  # inputs whose Jacobian has no entries
    non_finite: NonFinite | None = None
    unrepeatable: Spread | None = None  # between two backward calls for one row of the Jacobian


@dataclass(frozen=True)
class MeasureDerivative(Request[Derivative]):
    may_batch = True

    point: Point
    max_error: float
    wider_forward: WiderForward
    test_step: float | None = None  # the eps of a failing trial, to mark on the curve
    projected: bool = False  # the Jacobian is too large to check whole
    with_resolution: bool = True
    suspects: tuple[Suspect, ...] = ()


@dataclass(frozen=True)
class Measured:
    seed: int
    derivative: Derivative


@dataclass(frozen=True)
class ConventionsFound:
    """Only what leaves the op's own numbers unchanged is listed as `kept` or among the `stops`."""

    kept: tuple[ConventionUse, ...] = ()  # those of torch's operators that bear on the gradient
    stops: dict[str, ConventionUse] = field(default_factory=dict)  # for each input, the one that matters most
    steps: ConventionUse | None = None  # where the op rounds to whole numbers
    misused: tuple[ConventionUse, ...] = ()  # operators that the op hands an unsymmetric matrix


@dataclass(frozen=True)
class FindConventions(Request[ConventionsFound]):
    point: Point
    inputs: tuple[str, ...]  # whose gradients look wrong
