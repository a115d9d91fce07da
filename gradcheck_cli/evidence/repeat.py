"""Evidence on whether the op gives the same results each time, and keeps autograd's contract."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.evidence.base import Failure, Place, Point, Request
from gradcheck_cli.formats import Format


@dataclass(frozen=True)
class Spread:
    """The largest difference between results that ought to be equal."""

    size: float
    magnitude: float  # of the numbers that the result is made from
    format: Format
    stage: Literal["forward", "backward"]
    place: Place | None = None  # the input whose gradient differs
    noise: float = 0.0  # how far the result moves when only its rounding changes

    @property
    def relative(self) -> float:
        return self.size / self.magnitude if self.magnitude else float("inf")

    @property
    def beyond_noise(self) -> float:
        return self.relative if self.size > 8 * self.noise else 0.0


@dataclass(frozen=True)
class Repeats:
    runs: int
    format: Format
    free: Spread | None  # None if all runs were equal bit for bit
    pinned: Spread | None  # the same with every generator pinned; `free` again if it is only rounding
    generators: tuple[str, ...]  # those that the op draws from
    same_graph: Spread | None  # a second backward through one graph
    interleaved: Spread | None  # another forward between a forward and its backward
    threads_matter: bool  # one thread gives results that differ by more than rounding
    single_precision_values: bool  # every float64 gradient that varied holds float32 numbers
    forward_varies: bool
    system_noise: bool = False  # the forward reads the system's entropy, and never gives a value twice


@dataclass(frozen=True)
class Repeat(Request[Repeats]):
    point: Point
    runs: int
    persist: bool = False  # if sums reorder, go on for a while in search of a rare race


@dataclass(frozen=True)
class Origin:
    operator: str | None  # None for code that torch's dispatcher does not see
    node: str | None


@dataclass(frozen=True)
class FindOrigin(Request[Origin | None]):
    point: Point


Fingerprint = tuple[tuple[float, ...], ...]  # for each output and gradient, a few signed sums


@dataclass(frozen=True)
class Trace(Request[tuple[Fingerprint, ...]]):
    """Call the op on the point's inputs (A) and on others (B), in the given order."""

    point: Point
    order: str

    def leaves_worker_fit(self, reply: tuple[Fingerprint, ...]) -> bool:
        return True


Rule = Literal[
    "zero",
    "sign",
    "scale",
    "sum",
    "cotangent-layout",
    "input-layout",
    "drawn-layout",  # the same, for an input that is not contiguous to begin with
    "frozen",
    "undefined",
    "thread",
    "input-changed",
    "cotangent-changed",
]


@dataclass(frozen=True)
class Comparison:
    """Two calls that autograd treats as equivalent."""

    rule: Rule
    circumstance: str
    spread: Spread | None = None
    refusal: Failure | None = None


@dataclass(frozen=True)
class CheckContract(Request[tuple[Comparison, ...]]):
    """Its journal holds the circumstance of each call before it is made."""

    point: Point
