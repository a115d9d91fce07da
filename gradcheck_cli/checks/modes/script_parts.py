"""Calls an op in one of a mode's ways, and compares the result with eager mode's. Scripts copy it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable

from gradcheck_cli.checks.modes.ways.base import ControlFailed, ResultPair, Way
from gradcheck_cli.ops.tensors import as_real


def compare_with_eager(
    ways: Iterable[Way], circumstance: str, position: int | None = None, entry: int = 0, bound: float = 0.0
) -> None:
    """Compares one entry of one result. Without a `position`, the finding is that the call raises."""
    earlier: dict[str, Way] = {}
    for way in ways:
        if way.circumstance == circumstance:
            if first_call := earlier.get(way.name.removesuffix(" again") if way.needs else ""):
                first_call.attempt()
            with contextlib.suppress(ControlFailed):
                if (pair := way.attempt()) and position is not None:
                    _compare(pair, f"Reproduced: when {circumstance}", position, entry, bound)
            return
        earlier[way.name] = way


def _compare(pair: ResultPair, when: str, position: int, entry: int, bound: float) -> None:
    eager = pair.eager(pair.tensors, pair.cotangents)
    shapes, wanted = ([list(result.shape) for result in results] for results in (pair.got, eager))
    if shapes != wanted:
        sys.exit(f"{when}, the results have the shapes {shapes}, not {wanted}.")
    if position >= len(eager):
        return  # no entry of the tangent is off
    got, expected = pair.got[position], eager[position]
    if bound:
        first, second = (float(as_real(result).flatten()[entry]) for result in (got, expected))
        if not abs(first - second) <= bound:
            sys.exit(f"{when}, an entry is {first:.6g}, and eager reverse mode gives {second:.6g}.")
    elif got.dtype not in (expected.dtype, pair.narrow):
        sys.exit(f"{when}, a result is {got.dtype}, not {expected.dtype}.")
