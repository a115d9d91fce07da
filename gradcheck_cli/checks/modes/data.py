"""How each way of calling an op in a mode compares with eager reverse mode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gradcheck_cli.isolation.messages import Failure, Point, Request
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import Format


@dataclass(frozen=True)
class Attempt:
    """The call that is about to be made. It is sent ahead, so that a crash can be placed."""

    way: str
    circumstance: str
    stage: str  # "forward" or "backward" in the mode, or "eager"
    arguments: dict[str, Any] | None = None  # of the way, for a script that makes the same call


PREPARING = Attempt("", "", "eager")


@dataclass(frozen=True)
class ModeReading:
    """How one way ended. With none of its optional fields set, it agreed with eager mode."""

    attempt: Attempt
    disagreement: Finding | None = None
    failure: Failure | None = None
    deliberate: bool = False  # the failure is a raise or an assert in the op's own code
    obstacle: str | None = None  # why nothing could be compared
    excused: str | None = None  # a gross difference that rounding explains


@dataclass(frozen=True)
class TryMode(Request[tuple[ModeReading, ...]]):
    """Its journal holds each Attempt before it is made, and each ModeReading."""

    needs_first_call = False

    point: Point
    mode: str
    max_error: float
    rounding: Format  # the op's narrowest arithmetic
    options: dict[str, Any] = field(default_factory=dict)  # for the mode's ways
    confirmed_in: str | None = None  # the dtype that the gradient was confirmed in, if not the point's


@dataclass(frozen=True)
class FindOwnAutocast(Request[str | None]):
    """The dtype of the autocast that the op's forward runs under, although no probe turned one on."""

    point: Point
