"""What the op computes in, and which more precise forward can vouch for its slopes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.formats import Format
from gradcheck_cli.messages import Point, Request

Witness = Literal["float64", "reference"]


@dataclass(frozen=True)
class Arithmetic:
    """The narrowest arithmetic in the op."""

    format: Format
    how: Literal["declared", "cast", "tf32", "noise"] = "declared"  # how it showed itself
    where: str | None = None
    peak: float = 1.0  # the largest number seen inside the op
    quantises: bool = False  # it rounds to whole numbers itself, so a coarse staircase in it is not noise


@dataclass(frozen=True)
class Witnesses:
    arithmetic: Arithmetic
    best: Witness | None  # a more precise forward that matches the op's within its noise
    runs_wider: bool  # the op itself computes the same function in float64
    reference_gap: float | None = None  # set if the reference's forward is not the op's


@dataclass(frozen=True)
class FindWitnesses(Request[Witnesses]):
    needs_first_call = False
    harms_only_native_code = True

    point: Point
    wider: bool = True  # seek a more precise forward too
    intrusive: bool = True  # try float64 and a dispatch mode, which an op may not survive
