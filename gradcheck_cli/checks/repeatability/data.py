"""Evidence on whether the op gives the same results each time."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.isolation.messages import Point, Request, Spread
from gradcheck_cli.rounding.formats import Format


@dataclass(frozen=True)
class Repeats:
    point: Point
    runs: int
    format: Format
    free: Spread | None  # None if all runs were equal bit for bit
    pinned: Spread | None  # the same with every generator pinned; `free` again if it is only rounding
    generators: tuple[str, ...]  # those that the op draws from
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
    only_illustrates = True

    point: Point


Fingerprint = tuple[tuple[float, ...], ...]  # for each output and gradient, a few signed sums


@dataclass(frozen=True)
class Trace(Request[tuple[Fingerprint, ...]]):
    """Call the op on the point's inputs (A) and on others (B), in the given order."""

    point: Point
    order: str

    def leaves_worker_fit(self, reply: tuple[Fingerprint, ...]) -> bool:
        return True
