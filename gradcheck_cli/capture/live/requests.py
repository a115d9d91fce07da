"""What can be asked of a worker that holds a captured call, beside the checks. It imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.isolation.messages import Point, Request
from gradcheck_cli.results.model import FixSettings


@dataclass(frozen=True)
class MakeOwnCheck(Request[None]):
    """Makes the user's own check, and fails with what that raises."""

    settings: FixSettings | None  # in place of the call's dtype and tolerances


@dataclass(frozen=True)
class FindUses(Request[tuple[list[str], list[str]]]):
    """Asks for the names of the parameters whose stand-in the call uses, and of those whose original."""

    point: Point


@dataclass(frozen=True)
class MakePlainCall(Request[bytes]):
    """Asks for the pickled outputs and gradients of one call, up to the point's order."""

    point: Point
    fill: int | None  # a byte for new memory, so that unwritten bytes cannot agree by luck
