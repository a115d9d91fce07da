"""What a second pass does to the gradients that the first one left."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.isolation.messages import Place, Point, Request


@dataclass(frozen=True)
class Accumulated:
    place: Place
    error: float  # of its `.grad` after two passes, relative to twice that after one


@dataclass(frozen=True)
class AccumulateTwice(Request[tuple[Accumulated, ...]]):
    point: Point
