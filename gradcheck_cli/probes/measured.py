"""Keeps one point's Jacobians in the worker, so that its trials and its probes share them."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import cast

from gradcheck_cli.evidence.base import Point
from gradcheck_cli.evidence.trials import TryReplay
from gradcheck_cli.numerics.clearance import clear_of_kinks
from gradcheck_cli.numerics.graphs import LARGEST_BATCH, Graphs, Replayed, can_replay, layout_of
from gradcheck_cli.numerics.jacobians import Batcher, Jacobians
from gradcheck_cli.numerics.surface import Surface
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.tensors import signed
from gradcheck_cli.probes.bench import Bench

_MOST_GRAPHS = 4
_WORTH_BATCHING = 32  # numbers in and out


def _replayers(bench: Bench, point: Point, surface: Surface) -> list[Batcher]:
    """An earlier seed's graph, and a new one for an op whose other arguments change with the seed."""
    kept: dict[Hashable, Graphs] = bench.kept.setdefault("graphs", {})
    key = point.check, repr(point.params), layout_of(surface)

    def capture(surface: Surface) -> Replayed:
        if len(kept) == _MOST_GRAPHS and key not in kept:
            del kept[next(iter(kept))]
        kept[key] = Graphs(surface)
        return Replayed(kept[key], surface)

    if key not in kept:
        capture(surface)
    return [lambda surface: Replayed(kept[key], surface), capture]


def jacobians_of(
    bench: Bench, point: Point, surface: Surface, *, batched: bool, steady: bool = True
) -> Jacobians:
    # A batch draws its random numbers differently from plain calls.
    if not batched or point.pinned or len(surface.x) + len(surface.y) < _WORTH_BATCHING:
        return Jacobians(surface)
    if point.replayed and can_replay(surface):
        replayers = _replayers(bench, point, surface)
        return Jacobians(surface, replayers, replayers)
    # Vmap also orders sums in its own way, which would hide that they reorder.
    return Jacobians(surface, [Vectorized], [Vectorized] if steady else [])


def measured(bench: Bench, point: Point, *, batched: bool, steady: bool = True) -> Jacobians:
    if bench.kept.get("point") != point:
        forget(bench)
        surface = Surface(bench.subject(point))
        prepare = partial(jacobians_of, bench, point, batched=batched, steady=steady)
        jacobians = clear_of_kinks(surface, point.clearance, prepare) if point.clearance else prepare(surface)
        bench.kept.update(point=point, jacobians=jacobians)
    return cast(Jacobians, bench.kept["jacobians"])


def forget(bench: Bench) -> None:
    bench.kept.pop("point", None)
    bench.kept.pop("jacobians", None)


def try_replay(bench: Bench, request: TryReplay) -> bool:
    surface = Surface(bench.subject(request.point))
    vectorized = jacobians_of(bench, request.point, surface, batched=True, steady=request.steady)
    if vectorized.batched or not can_replay(surface):
        return False
    graphs = Graphs(surface)
    graphs.load(surface)
    _ = graphs.forward, graphs.backward
    # A kernel on the default stream ran once, at capture, and is not in the graph. Other inputs show that.
    moved = surface.moved_to(surface.round(surface.x * (1 - signed(surface.x, 0).abs() / 16)))
    replayers = [partial(Replayed, graphs)]
    # A whole batch of samples, since branches that share a scratch buffer only clash when they differ.
    return Jacobians(moved, replayers, replayers, samples=LARGEST_BATCH).batched
