"""What one forward and two backwards leave changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.isolation.messages import Failure, Place, Point, Request, Spread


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
