"""Keeps one point's Jacobians in the worker, so that its trials and its probes share them."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import cast

from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.clearance import clear_of_kinks
from gradcheck_cli.numerics.graphs import GraphBatches, Graphs, can_capture, layout_of
from gradcheck_cli.numerics.jacobians import Batcher, Jacobians
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import has_compiled

_MOST_GRAPHS = 4
_WORTH_BATCHING = 32  # numbers in and out


def _graph_batchers(worker: WorkerState, point: Point, vector_op: VectorOp) -> list[Batcher]:
    """Offers an earlier seed's graph, and then a new one, since other arguments may change with the seed."""
    kept: dict[Hashable, Graphs] = worker.kept.setdefault("graphs", {})
    key = point.check, repr(point.params), layout_of(vector_op)

    def capture(vector_op: VectorOp) -> GraphBatches:
        if len(kept) == _MOST_GRAPHS and key not in kept:
            del kept[next(iter(kept))]
        kept[key] = Graphs(vector_op)
        return GraphBatches(kept[key], vector_op)

    if key not in kept:
        capture(vector_op)
    return [lambda vector_op: GraphBatches(kept[key], vector_op), capture]


def jacobians_of(
    worker: WorkerState, point: Point, vector_op: VectorOp, *, repeats_exactly: bool = True
) -> Jacobians:
    """Returns the op's Jacobians, not yet measured, with each way of batching that the point allows."""
    batching = point.execution.batching
    if batching == "none" or len(vector_op.x) + len(vector_op.y) < _WORTH_BATCHING:
        return Jacobians(vector_op)
    # A graph's replay cannot reseed the generators.
    if batching == "graph" and not point.wrappers.pinned and can_capture(vector_op):
        batchers = _graph_batchers(worker, point, vector_op)
        return Jacobians(vector_op, batchers, batchers)
    if has_compiled():
        return Jacobians(vector_op)  # under vmap the compiler gives up on a function, also for later calls
    # Vmap also orders sums in its own way, which would hide that they reorder.
    return Jacobians(vector_op, [Vectorized], [Vectorized] if repeats_exactly else [])


def cached_jacobians(worker: WorkerState, point: Point, *, repeats_exactly: bool = True) -> Jacobians:
    """Returns the Jacobians at this point, with whatever an earlier request has measured of them."""
    if worker.kept.get("point") != point:
        drop_cached_jacobians(worker)
        vector_op = VectorOp(worker.op_at(point))
        prepare = partial(jacobians_of, worker, point, repeats_exactly=repeats_exactly)
        jacobians = (
            clear_of_kinks(vector_op, point.clearance, prepare) if point.clearance else prepare(vector_op)
        )
        worker.kept.update(point=point, jacobians=jacobians)
    return cast(Jacobians, worker.kept["jacobians"])


def drop_cached_jacobians(worker: WorkerState) -> None:
    worker.kept.pop("point", None)
    worker.kept.pop("jacobians", None)
