"""Calls the op at one size after another."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradcheck_cli.checks.large.data import NoRoom, RepeatMismatch, TooSlow, TrySizes
from gradcheck_cli.checks.large.probes.room import can_ever_fit, room_for
from gradcheck_cli.checks.large.repeating import Repeater
from gradcheck_cli.isolation.messages import Point, Stage
from gradcheck_cli.native.stack import install_fault_handler
from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import GROSS_ERROR


def op_to_repeat(worker: WorkerState, point: Point) -> FlatOp:
    """Returns the op without the copies of a shield, and without autotuning anew at each size."""
    flat = worker.flat_op(point.wrapped(shielded=False))
    worker.pulse.enter("forward")
    flat.call(*writable_copies(copies_of(flat.tensors)))  # an op may import Triton at its first call
    worker.pulse.enter("probe")
    worker.configs.force("0")
    return flat


def repeater_of(worker: WorkerState, flat: FlatOp, axes: Sequence[int | None], seed: int) -> Repeater:
    def enter(stage: Stage) -> None:
        worker.synchronize()  # a kernel's fault belongs to the stage that launched it
        worker.pulse.enter(stage)

    return Repeater(flat.call, flat.tensors, axes, seed, enter)


def _mismatch(
    flat: FlatOp, repeater: Repeater, periods: int, sums: Mapping[int, Tensor]
) -> RepeatMismatch | None:
    for relative, result in repeater.differences(periods, sums):
        if relative > GROSS_ERROR:
            place = None if result.input is None else flat.slots[result.input].place
            output = f"output {result.output}" if len(repeater.usual_shapes) > 1 else "the output"
            return RepeatMismatch(periods, f"the gradient of {place}" if place else output, place, relative)
    return None


def try_sizes(worker: WorkerState, request: TrySizes) -> RepeatMismatch | NoRoom | TooSlow | None:
    flat = op_to_repeat(worker, request.point)
    install_fault_handler(worker.device.type)
    repeater = repeater_of(worker, flat, request.axes, request.point.seed)
    sums = {at: values for at, values in repeater.sums().items() if at in request.sums}
    seconds: dict[int, float] = {}

    def attempt(periods: int) -> RepeatMismatch | NoRoom | None:
        worker.record(periods)
        with room_for(worker, needed := periods * request.peak_bytes) as available:
            if needed > available:
                return NoRoom(periods, needed, available)
            started = time.monotonic()
            try:
                mismatch = _mismatch(flat, repeater, periods, sums)
            except torch.cuda.OutOfMemoryError:
                return NoRoom(periods, needed, available)
            except Exception:
                worker.synchronize()  # a library may report an earlier kernel's fault in words of its own
                raise
            seconds[periods] = time.monotonic() - started
            return mismatch

    for before, periods in zip((None, *request.sizes), request.sizes, strict=False):
        is_slow = before and seconds[before] * periods / before > request.timeout
        # A lack of room is told first, since it does not depend on how busy the machine is.
        if before and is_slow and can_ever_fit(worker.device, periods * request.peak_bytes):
            if stop := attempt(before):  # once more, now that it is compiled
                return stop
            if (expected := seconds[before] * periods / before) > request.timeout:
                return TooSlow(periods, expected)
        if stop := attempt(periods):
            return stop
    return None
