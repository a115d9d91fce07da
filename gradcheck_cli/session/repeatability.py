"""Asks for repeats, and for the follow-ups that tell why they differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.diagnosis.repeatability import (
    Traces,
    Variation,
    rounding_format,
    state_across_processes,
    traces_differ,
)
from gradcheck_cli.evidence.base import Failure, Point
from gradcheck_cli.evidence.repeat import FindOrigin, Origin, Trace
from gradcheck_cli.formats import Format
from gradcheck_cli.isolation.crew import Asker
from gradcheck_cli.model import Finding

RUNS = 24
RUNS_ON_LATER_SEEDS = 6
RUNS_WHEN_LARGE = 3
RUNS_FOR_A_RARE_DIFFERENCE = 300
TRACES = 2  # each in a process that has never called the op


def find_origin(asker: Asker, point: Point) -> Origin | None:
    reply = asker.ask(FindOrigin(point))
    return None if isinstance(reply, Failure) else reply


def _trace(asker: Asker, point: Point, repeats: int, large: bool) -> Traces | None:
    requests = Trace(point, "AB" + "A" * repeats), Trace(point, "BA")
    ask = partial(asker.ask, fresh=True)
    a_first, b_first = map(ask, requests) if large else asker.map(ask, requests)
    return None if isinstance(a_first, Failure) or isinstance(b_first, Failure) else Traces(a_first, b_first)


def _state(asker: Asker, point: Point, rounding: Format, repeats: int, large: bool) -> Finding | None:
    traces = _trace(asker, point, repeats, large)
    if (
        traces is None
        or not traces_differ(traces, rounding)
        or (rerun := _trace(asker, point, repeats, large)) is None
    ):
        return None
    return state_across_processes(point, traces, rerun, rounding)


def find_defects(
    asker: Asker, variations: Sequence[Variation], *, pinned: bool, thorough: bool, large: bool
) -> list[Finding]:
    """A race or state, if the repeats show one. `thorough` also looks for state that repeats cannot show."""
    unexplained = [variation for variation in variations if variation.unexplained]
    variation = max(unexplained, key=lambda v: v.size(v.unexplained) == "gross", default=variations[0])
    point = replace(variation.point, pinned=pinned)
    if asker.isolated and (unexplained or thorough):
        rounding = rounding_format(variation.repeats, variation.repeats.format, variation.arithmetic)
        if state := _state(asker, point, rounding, RUNS if unexplained and not large else 1, large):
            return [state]
    if unexplained:
        return [variation.race(None if large else find_origin(asker, point), traced=asker.isolated)]
    found = [variation.state_within_process() for variation in variations]
    if not any(variation.repeats.forward_varies for variation in variations):
        found += [variation.random_backward() for variation in variations]
    return list(filter(None, found))[:1]
