"""Compares an op's arguments before and after each stage, and its second backward with its first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from torch import Tensor

from gradcheck_cli.checks.in_place.data import FindInPlaceWork, InPlaceWork, Overwrite
from gradcheck_cli.isolation.messages import Failure, Place, Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner, worst
from gradcheck_cli.numerics.cancellation import with_cancellation
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of, largest_gap
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import LIMIT_MARGIN, NOISE_MARGIN, TRIES_IN_A_ROW, allowed_error


def _changed(
    stage: Literal["forward", "backward"],
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    places: Sequence[Place | None],
) -> Iterator[Overwrite]:
    for old, new, place in zip(before, after, places, strict=True):
        if size := largest_gap(old, new):
            yield Overwrite(place, stage, size)


def _overwrites(runner: CallRunner, op: OpUnderTest) -> Iterator[Overwrite]:
    """An op may update buffers, such as running statistics, and an input that it marks as dirty."""
    leaves, cotangents = op.fresh_tensors(), copies_of(runner.cotangents)
    tensors = writable_copies(leaves)
    nodes = [tensor.grad_fn for tensor in tensors]
    results = op.forward(tensors)
    quiet = [index for index in op.checked if tensors[index].grad_fn is nodes[index]]
    watched, places = [tensors[index] for index in quiet], [op.flat.slots[index].place for index in quiet]
    yield from _changed("forward", [leaves[index] for index in quiet], watched, places)
    before = copies_of(watched)
    op.backward(
        [results[index] for index in runner.kept], [leaves[index] for index in op.checked], cotangents
    )
    yield from _changed("backward", before, watched, places)
    yield from _changed("backward", runner.cotangents, cotangents, [None] * len(cotangents))


def _second_backward(
    worker: WorkerState, runner: CallRunner, op: OpUnderTest, seed: int
) -> Spread | Failure | None:
    """Returns how a second backward through one graph differs from the first, if it does on every try."""
    spread, earliest = None, None
    for _ in range(TRIES_IN_A_ROW):
        seed_generators(seed)
        leaves = op.fresh_tensors()
        results = op.forward(writable_copies(leaves))
        outputs = [results[index] for index in runner.kept]
        values = [output.detach().clone() for output in outputs]
        seed_generators(seed + 1)
        first = CallResults(values, runner.backward(outputs, leaves, again=True))
        seed_generators(seed + 1)
        try:
            second = CallResults(values, runner.backward(outputs, leaves, again=True))
        except Exception as error:
            return worker.survivable(error)
        earliest = earliest or first
        spreads, chance = runner.spreads(first, second), worst(runner.spreads(earliest, first))
        if not any(spreads):
            return None
        spread = worst(with_cancellation(runner, first, spreads))
        if spread is None or spread.relative <= LIMIT_MARGIN * allowed_error(spread.format, 0.0):
            return None
        if chance and NOISE_MARGIN * chance.size > spread.size:
            return None
    return spread


def find_in_place_work(worker: WorkerState, request: FindInPlaceWork) -> InPlaceWork:
    point = request.point
    runner, bare = CallRunner(worker.op_at(point), point.seed), worker.op_at(point.wrapped(shielded=False))
    return InPlaceWork(tuple(_overwrites(runner, bare)), _second_backward(worker, runner, bare, point.seed))


PROBES = (find_in_place_work,)
