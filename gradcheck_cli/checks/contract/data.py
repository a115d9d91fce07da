"""Pairs of calls that autograd treats as equivalent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.isolation.messages import Failure, Place, Point, Request, Spread
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import Format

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
]
_LARGE, _LARGE_IN_16_BITS = 1024.0, 16.0


@dataclass(frozen=True)
class RuleTrial:
    """Two calls that autograd treats as equivalent."""

    rule: Rule
    circumstance: str
    spread: Spread | None = None
    failure: Failure | None = None
    relaid: Place | None = None  # the input whose layout was changed
    in_kernel: bool = False  # the op calls compiled code of its own


@dataclass(frozen=True)
class CheckContract(Request[tuple[RuleTrial, ...]]):
    """Its journal holds the circumstance of each call before it is made."""

    point: Point


@dataclass(frozen=True)
class AccumulateTwice(Request[list[Finding]]):
    point: Point
    limit: float  # the relative error of `.grad` that is no defect


def large_factor(rounding: Format) -> float:
    """Returns how far to scale a cotangent up: a power of two, which rounds nothing, short of overflow."""
    return _LARGE_IN_16_BITS if rounding.is_narrow else _LARGE
