"""Compares an op's arguments before and after each stage, and its second backward with its first."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.in_place.check import FindInPlaceWork
from gradcheck_cli.isolation.messages import Failure, Place, Point, Spread, Stage
from gradcheck_cli.numerics.calls import CallResults, CallRunner, worst
from gradcheck_cli.numerics.cancellation import with_cancellation
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of, largest_gap
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.tolerances import LIMIT_MARGIN, NOISE_MARGIN, TRIES_IN_A_ROW, allowed_error


def _changes(runner: CallRunner, op: OpUnderTest) -> Iterator[tuple[Stage, Place | None, float]]:
    """Yields how far each stage of one call changes each input, and each cotangent, which has no place.

    An op may update buffers, such as running statistics, and an input that it marks as dirty.
    """
    leaves, cotangents = op.fresh_tensors(), copies_of(runner.cotangents)
    tensors = writable_copies(leaves)
    nodes = [tensor.grad_fn for tensor in tensors]
    results = op.forward(tensors)
    not_dirty = [index for index in op.checked if tensors[index].grad_fn is nodes[index]]
    for index in not_dirty:
        yield "forward", op.flat.slots[index].place, largest_gap(leaves[index], tensors[index])
    after_forward = {index: tensors[index].detach().clone() for index in not_dirty}
    op.backward([results[at] for at in runner.kept], [leaves[index] for index in op.checked], cotangents)
    for index in not_dirty:
        yield "backward", op.flat.slots[index].place, largest_gap(after_forward[index], tensors[index])
    for before, after in zip(runner.cotangents, cotangents, strict=True):
        yield "backward", None, largest_gap(before, after)


def _overwriting(point: Point, stage: Stage, place: Place | None, size: float) -> Finding:
    evidence = [f"Its values changed by up to {number(size, 2)} during the {stage}."]
    if place is None:
        summary = "The backward overwrites grad_output, which autograd may share with other nodes."
        remedy, rule = "Clone grad_output before any in-place operation on it.", "overwrites-cotangent"
    else:
        summary = f"The {stage} overwrites its input {place.name}."
        or_declare = ", or call ctx.mark_dirty on the input and return it" if stage == "forward" else ""
        remedy, rule = f"Write into a new tensor{or_declare}.", "overwrites-input"
    return finding("wrong-gradient", "contract", summary, evidence, point, place, remedy=remedy, rule=rule)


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


def _single_backward(point: Point, spread: Spread) -> Finding:
    whose = f"the gradient of {spread.place.name}" if spread.place else "a gradient"
    how = "not finite" if math.isinf(spread.size) else f"{percent(spread.relative)} off"
    return finding(
        "nondeterminism",
        "state",
        "A second backward through the same graph gives another gradient.",
        [f"The second time, {whose} is {how}.", "With a new forward for each backward, the gradients agree."],
        point,
        spread.place,
        remedy="Leave what ctx holds unchanged in the backward, or raise an error on a second one.",
        rule="single-backward",
        conditions={"limit": spread.format.allowance},
    )


def find_in_place_work(worker: WorkerState, request: FindInPlaceWork) -> Outcome:
    point = request.point
    runner, bare = CallRunner(worker.op_at(point), point.seed), worker.op_at(point.wrapped(shielded=False))
    overwrites = [(stage, place, size) for stage, place, size in _changes(runner, bare) if size]
    findings = [_overwriting(point, *each) for each in overwrites]
    second = _second_backward(worker, runner, bare, point.seed)
    if isinstance(second, Failure):
        return Outcome(findings, [f"The op refuses a second backward through one graph: {headline(second)}"])
    # A backward that overwrites its input differs the second time, and the overwriting is the fault.
    if second and not any(place and stage == "backward" for stage, place, _ in overwrites):
        findings.append(_single_backward(point, second))
    return Outcome(findings)


PROBES = (find_in_place_work,)
