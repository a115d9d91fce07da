"""Calls an op in one of a mode's ways, and compares the result with eager mode's."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gradcheck_cli.checks.modes.ways.autocast import autocast_ways
from gradcheck_cli.checks.modes.ways.base import Call, ControlFailed, Subject, Way
from gradcheck_cli.checks.modes.ways.checkpoint import checkpoint_ways
from gradcheck_cli.checks.modes.ways.compiled import compile_ways
from gradcheck_cli.checks.modes.ways.forward import forward_ways
from gradcheck_cli.checks.modes.ways.stream import stream_ways
from gradcheck_cli.checks.modes.ways.vmap import vmap_ways
from gradcheck_cli.checks.script_parts import Case
from gradcheck_cli.ops.generators import Pins
from gradcheck_cli.ops.tensors import as_real

# For experiments.
__all__ = ["autocast_ways", "checkpoint_ways", "compile_ways", "forward_ways", "stream_ways", "vmap_ways"]


def subject_of(case: Case, seed: int, *, order: int, in_place: bool, draws: bool) -> Subject:
    names = list(case.tensors)
    call_of: Callable[..., Sequence[Tensor]] = case.call

    def function(wrap: Callable[[Any], Any]) -> Call:
        instead = {"op": wrap(case.op)} if order == 1 else {}
        return lambda *tensors: call_of(dict(zip(names, tensors, strict=True)), **instead)

    pins = (
        Pins(lambda: case.call({name: t.clone() for name, t in case.tensors.items()}), seed).held
        if draws
        else None
    )
    return Subject(function, list(case.tensors.values()), names, seed, order, in_place, pins)


def differs_from_eager(
    ways: Iterable[Way], circumstance: str, position: int | None = None, entry: int = 0, bound: float = 0.0
) -> str | None:
    """Looks at one entry of one result, or without a `position` at whether the way raises."""
    earlier: dict[str, Way] = {}
    for way in ways:
        if way.circumstance == circumstance:
            if first_call := earlier.get(way.name.removesuffix(" again") if way.needs else ""):
                first_call.attempt()
            return _shown_by(way, position, entry, bound)
        earlier[way.name] = way
    return None


def _shown_by(way: Way, position: int | None, entry: int, bound: float) -> str | None:
    try:
        pair = way.attempt()
    except ControlFailed:
        return None
    except Exception:
        traceback.print_exc()
        return f"an exception is raised when {way.circumstance}."
    if pair is None or position is None:
        return None
    eager = pair.eager(pair.tensors, pair.cotangents)
    if [result.shape for result in pair.got] != [result.shape for result in eager]:
        print(f"Shapes: {[list(r.shape) for r in pair.got]}; in eager mode: {[list(r.shape) for r in eager]}")
        return f"the shapes are wrong when {way.circumstance}."
    if position >= len(eager):
        return None  # no entry of the tangent is off
    got, expected = pair.got[position], eager[position]
    if not bound:
        print(f"The result is {got.dtype}; in eager mode it is {expected.dtype}")
        return None if got.dtype in (expected.dtype, pair.narrow) else f"it is so when {way.circumstance}."
    first, second = (float(as_real(result).flatten()[entry]) for result in (got, expected))
    print(f"When {way.circumstance}, the entry is {first:.6g}; eager reverse mode gives {second:.6g}")
    return None if abs(first - second) <= bound else f"they differ by more than {bound:.2g}."
