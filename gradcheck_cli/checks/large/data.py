"""The axes along which an op's inputs can be repeated, and what stops it as they grow.

The large inputs are periodic along that axis, and sizes are counted in periods. One period holds `COPIES`
variants of the user's inputs, one after another.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.isolation.messages import Place, Point, Request
from gradcheck_cli.results.model import Status

# An odd number, so that an offset which wraps by a power of two lands on other values.
COPIES = 3
CONTROL = 3  # periods in the small call that must pass first: a first, a middle and a last


@dataclass(frozen=True)
class SizeLimits:
    offset: int = 2**31  # the first that an int cannot hold
    grid: int = 65_535  # blocks along y or z


@dataclass(frozen=True)
class Extent:
    """A tensor that grows with the inputs."""

    name: str
    elements: int  # in each period
    itemsize: int


@dataclass(frozen=True)
class Axis:
    """An axis along which samples are independent, as those of a batch are."""

    of_inputs: tuple[int | None, ...]  # None for a tensor that is not repeated
    lead: str  # the input that reports describe it by
    shape: tuple[int, ...]  # of that input, as given
    dim: int
    period: int  # its length along the axis
    largest: Extent  # among inputs and outputs
    largest_made: Extent  # with the op's temporaries too
    peak_bytes: int  # for each period
    fixed_constants: tuple[str, ...]  # inputs that are neither repeated nor trained, as a workspace might be
    sums: tuple[int, ...]  # inputs that are not repeated, and whose gradient is a steady sum over the samples

    def length(self, periods: int) -> int:
        return periods * self.period

    def describe(self, periods: int) -> str:
        shape = [self.length(periods) if at == self.dim else size for at, size in enumerate(self.shape)]
        return f"{self.lead} of shape {shape}"


@dataclass(frozen=True)
class RepeatMismatch:
    """Equal samples got different results."""

    periods: int
    how: str  # such as "the gradient of x is not finite"
    input: Place | None


@dataclass(frozen=True)
class LeftOut:
    """Why the case was not tried, or shows nothing."""

    why: str
    status: Status = Status.NOT_APPLICABLE
    lacks_room: bool = False


@dataclass(frozen=True)
class FindAxes(Request[tuple[Axis, ...] | LeftOut]):
    """Its journal holds each choice of axes before that is tried, since a wrong one may crash the op."""

    needs_first_call = False

    point: Point
    crashed: tuple[tuple[int | None, ...], ...] = ()

    def leaves_worker_fit(self, reply: tuple[Axis, ...] | LeftOut) -> bool:
        return True


@dataclass(frozen=True)
class TrySizes(Request[RepeatMismatch | LeftOut | None]):
    """Goes as far as the first size that does not pass. Its journal holds each one before it is tried."""

    needs_first_call = False

    point: Point
    axes: tuple[int | None, ...]  # this and the next two are those of an Axis
    sums: tuple[int, ...]
    peak_bytes: int
    sizes: tuple[int, ...]  # ascending
    timeout: float

    def leaves_worker_fit(self, reply: RepeatMismatch | LeftOut | None) -> bool:
        return not isinstance(reply, RepeatMismatch)
