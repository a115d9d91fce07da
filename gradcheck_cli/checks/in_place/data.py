"""What one forward and two backwards leave changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.messages import Failure, Place, Point, Request, Spread
from gradcheck_cli.model import Trial


@dataclass(frozen=True)
class Overwrite:
    place: Place | None  # None for a cotangent
    stage: Literal["forward", "backward"]
    size: float


@dataclass(frozen=True)
class InPlaceWork:
    overwrites: tuple[Overwrite, ...]  # those that autograd is not told of
    second_backward: Spread | Failure | None  # how it differs from the first, where fresh calls agree


@dataclass(frozen=True)
class FindInPlaceWork(Request[InPlaceWork]):
    point: Point


@dataclass(frozen=True)
class OnCopies:
    """The trials of an op that works in place, as they end when it is given fresh copies."""

    trials: tuple[Trial, ...]
