"""What the op computes in, and which more precise forward can vouch for its slopes."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.checks.facts import WiderForward
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class FindWiderForward(Request[WiderForward]):
    needs_first_call = False
    harms_only_native_code = True

    point: Point
    wider: bool = True  # seek a more precise forward too
    intrusive: bool = True  # try float64 and a dispatch mode, which an op may not survive
