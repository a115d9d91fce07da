"""Calls the op at one size after another."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial

from gradcheck_cli.checks.large.data import LeftOut, RepeatMismatch, TrySizes
from gradcheck_cli.checks.large.probes.room import within_room
from gradcheck_cli.checks.large.repeating import Repeater
from gradcheck_cli.isolation.messages import Point, Stage
from gradcheck_cli.native.stack import install_fault_handler
from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.phrases import percent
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


def try_sizes(worker: WorkerState, request: TrySizes) -> RepeatMismatch | LeftOut | None:
    flat = op_to_repeat(worker, request.point)
    install_fault_handler(worker.device.type)
    repeater = repeater_of(worker, flat, request.axes, request.point.seed)
    sums = {at: values for at, values in repeater.sums().items() if at in request.sums}
    last, pace = 0, 0.0  # the latest size that passed, and its seconds for each period

    def mismatch_at(periods: int) -> RepeatMismatch | None:
        nonlocal last, pace
        worker.record(periods)
        started = time.monotonic()
        for relative, result in repeater.differences(periods, sums):
            if relative > GROSS_ERROR:
                place = None if result.input is None else flat.slots[result.input].place
                output = f"output {result.output}" if len(repeater.usual_shapes) > 1 else "the output"
                name = f"the gradient of {place}" if place else output
                off = f"differs by up to {percent(relative)}" if relative < math.inf else "is not finite"
                return RepeatMismatch(periods, f"{name} {off}", place)
        last, pace = periods, (time.monotonic() - started) / periods
        return None

    def in_time(periods: int) -> RepeatMismatch | LeftOut | None:
        try:
            # A size that seems slow is timed once more, now that it is compiled.
            if pace * periods > request.timeout and (mismatch := mismatch_at(last)):
                return mismatch
            if pace * periods > request.timeout:
                return LeftOut(f"the next size would take about {pace * periods:,.0f} s, past the timeout")
            return mismatch_at(periods)
        except Exception:
            worker.synchronize()  # a library may report an earlier kernel's fault in words of its own
            raise

    in_all = request.sizes[-1] * request.peak_bytes
    for periods in request.sizes:
        if stop := within_room(worker, partial(in_time, periods), periods * request.peak_bytes, in_all):
            return stop
    return None
