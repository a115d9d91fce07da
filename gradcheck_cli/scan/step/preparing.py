"""Readies a recorded step for measurements, by replaying it as it was and in a wider dtype."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.results.model import Status
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, LIMIT_MARGIN, breach_limit
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.values import is_finite, rounding_of
from gradcheck_cli.scan.step.collisions import read_back
from gradcheck_cli.scan.step.large import inner_products
from gradcheck_cli.scan.step.measuring import Meter, ParameterMove, StepDirection
from gradcheck_cli.scan.step.ranks import Peers
from gradcheck_cli.scan.step.records import NoReplay, StepRecord, Trained, sources_of
from gradcheck_cli.scan.step.replaying import (
    Inputs,
    Outputs,
    Run,
    StepReplay,
    draws_by_dtype,
    is_silent_write,
)
from gradcheck_cli.scan.step.tape import StepTape, is_checkpoint
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import Call, Kind
from gradcheck_cli.torch_internals import distributed

# Relative to a parameter's size, the likeliest to resolve first. A longer one sees past hidden rounding.
_STEPS = {64: (1e-6, 1e-4, 1e-2), 32: (1e-3, 1e-4, 1e-2), 16: (3e-2, 1e-1)}
_MOST_IN_FLOAT64_ON_A_GPU = 2**22  # parameters
_MEAN_OVER_A_BATCH = re.compile(r"mean|.*_loss|.*cross_entropy.*")


class PreparedStep:
    """A step whose replay has been seen to give the script's own losses, ready for measurements."""

    def __init__(self, scan: ScanContext, record: StepRecord, peers: Peers, on_replay: Callable[[], None]):
        self.scan, self.peers, self._on_replay = scan, peers, on_replay
        self.original = self.record = record  # as the script made it, and with its regions opened
        self.regions = [call for call in record.calls if call.uncompiled]
        self.rounding = rounding_of(
            dtype
            for call in record.calls
            for dtype in (*call.autocast.values(), *(value.dtype for value in (*call.inputs, *call.outputs)))
            if dtype.itemsize > 1
        )
        try:
            if peers.any(self.regions or any(map(is_checkpoint, record.calls))):
                self.record = peers.together(self._opened)
            talks = peers.together(self._control)
        except NoReplay:
            if self.record is record and not self.regions:
                raise
            self.record = record  # a compiler draws other random numbers
            talks = peers.together(self._control)
        if self.record is record and self.regions:
            why = "it could not be replayed uncompiled, so they were judged with the whole step only"
            scan.journal.leave_out("any custom ops in compiled code", Status.NOT_APPLICABLE, why)
        self.is_joint = peers.any(talks)
        self.group = peers if self.is_joint else Peers(alone=True)  # those that decide together
        self._has_gpu_draws = self.group.any(any(map(draws_by_dtype, self.record.calls)))
        self._widen()

    def _opened(self) -> StepRecord:
        """Returns the step with the calls inside compiled code and checkpoints, by recording a replay."""
        record, tape = self.original, StepTape(self.scan, lambda _: True, opens=True)
        replay = StepReplay(record, self._on_replay)

        def watch(call: Call, inputs: Inputs, run: Run) -> Outputs:
            tape.origin = None if call.uncompiled or is_checkpoint(call) else call.origin
            # The custom ops that the compiler hid are met for the first time.
            with self.scan.watching() if call.uncompiled else nullcontext():
                outputs = run()
            tape.origin = call.origin
            return outputs

        tape.start()
        try:
            with hooks.uncompiled(), replay.running(watch) as results:
                roots = tape.roots_of(results)
                by_leaf = {id(leaf): record.owners[value] for value, leaf in replay.leaves.items()}
        finally:
            tape.stop()
        if tape.gave_up:
            raise NoReplay(tape.gave_up)
        pairs = zip(record.losses, roots, strict=True)
        losses = [replace(loss, value=root, end=len(tape.calls)) for loss, root in pairs]
        owners = {value: by_leaf[id(value.leaf)] for value in sources_of(losses) if id(value.leaf) in by_leaf}
        return replace(record, losses=losses, owners=owners)

    def _control(self) -> bool:
        """Replays the step unchanged, which must give the script's losses. Returns whether ranks talk."""
        talked, replay = distributed.communications(), StepReplay(self.record, self._on_replay)
        self._losses, self.own = replay.differentiate(functools.partial(read_back, self.scan))
        talks = distributed.communications() != talked
        apart = relative_difference(self._losses, [distributed.whole(e.result) for e in self.record.losses])
        if apart > breach_limit(self.rounding, 0.0) / LIMIT_MARGIN:
            raise NoReplay("a replay gives other losses than the script did")
        self.is_exact = not apart and not self.regions
        return talks

    def _widen(self) -> None:
        """Settles on the widest dtype in which the step runs and keeps its gradient."""
        on_gpu = sum(each.parameter.numel() for each in self.record.trained if each.parameter.is_cuda)
        is_large = self.peers.any(on_gpu > _MOST_IN_FLOAT64_ON_A_GPU)
        for dtype in (torch.float32,) if is_large else (torch.float64, torch.float32):
            with suppress(NoReplay):
                return self.peers.together(functools.partial(self._try, dtype))
        return self.peers.together(functools.partial(self._try, None))

    def _meter(self, record: StepRecord, dtype: torch.dtype | None, **options: bool) -> Meter:
        return Meter(StepReplay(record, self._on_replay, dtype, **options), self.group)

    def _try(self, dtype: torch.dtype | None) -> None:
        """Replays the step in this dtype, whose gradient `wide` must be near the `own` of the control."""
        self.meter, ops = self._meter(self.record, dtype, same_draws=False), self.scan.journal.ops
        # In a second derivative, a call's inputs also get gradients from its backward's backward.
        calls = [] if self.meter.replay.is_second_order else self.record.calls
        self.watched = {call for call in calls if call.op and call.key in ops and not self.talks(call)}
        losses, self.wide = self.meter.differentiate(self.watched)
        # The script's own dropout masks can be drawn only in its dtypes, whose rounding would drown a short
        # step. So slopes are measured under other masks, and a second replay shows the script's rounding.
        has_other_masks = dtype and self._has_gpu_draws
        self.precise = self._meter(self.record, dtype).differentiate()[1] if has_other_masks else self.wide
        limit = GROSS_ERROR if self.rounding.is_narrow else BEYOND_ROUNDING
        if dtype and not (_is_within(self.precise, self.own, limit) and all(map(is_finite, losses))):
            raise NoReplay("the step gives another gradient in higher precision")
        own_bits = 16 if self.rounding.is_narrow else 64 if self.rounding == FLOAT64 else 32
        self.bits = max(own_bits, torch.finfo(dtype).bits if dtype else 0)
        self.steps = _STEPS[self.bits]

    def talks(self, call: Call) -> bool:
        """Whether it talks to other ranks."""
        if op := call.op and self.scan.journal.ops.get(call.key):
            return op.communicates
        return distributed.is_collective(call.function) or call.key.startswith("torch.distributed")

    @property
    def unwatched(self) -> list[Call]:
        """The calls that only the whole slope can vouch for."""
        others = (call for call in self.record.calls if call not in self.watched)
        return [
            c for c in others if c.kind in (Kind.CUSTOM, Kind.COMPILED) or self.talks(c) or is_silent_write(c)
        ]

    def other_objectives(self) -> list[float]:
        """Returns the factors by which the script may mean to differ from the mean of the ranks' losses."""
        peers, ranks = self.peers, self.peers.count
        if ranks == 1:
            return []
        makers = [loss.value.producer for loss in self.original.losses if loss.value.producer]
        is_one_loss = len(set(peers.each(str([loss.flatten()[:8].tolist() for loss in self._losses])))) == 1
        is_mean = all(
            _MEAN_OVER_A_BATCH.fullmatch(c.name) and c.kwargs.get("reduction") != "sum" for c in makers
        )
        scalings = (call for call in self.original.calls if "mul" in call.name and not call.inputs[0].shape)
        is_multiplied = any(
            type(arg) in (int, float) and arg == ranks for call in scalings for arg in call.args
        )
        wanted = {ranks: not (is_one_loss or is_mean), 1 / ranks: is_multiplied and self.is_joint}
        return [scale for scale, holds in wanted.items() if peers.any(holds)]

    def bears_out(
        self, moves: Mapping[Trained, ParameterMove], claimed: float, gap: float, *, same_draws: bool = False
    ) -> bool:
        """Whether the losses have the claimed slope after all, to within a small share of the gap.

        Two faults may cancel. Or the gradient is implicit, and so the slope when what is detached moves too.
        """
        dtype, needs_masks = self.meter.replay.dtype, same_draws and self._has_gpu_draws
        held = self._meter(self.record, dtype) if needs_masks else Meter(self.meter.replay, self.group)
        for meter in (held, self._meter(self.original, dtype, follows_detached=True, same_draws=same_draws)):
            for step in self.steps[:2]:
                read = functools.partial(meter.read, StepDirection(moves), step)
                if (reading := read() if self.is_joint else attempt(read)) is None:
                    return False
                if abs(reading.losses.value - claimed) + reading.losses.bar < BEYOND_ROUNDING * abs(gap):
                    return True
        return False


def _is_within(gradients: Mapping[Trained, Tensor], others: Mapping[Trained, Tensor], limit: float) -> bool:
    """Whether the whole gradients differ by no more than this share of the others' norm."""
    apart = size = 0.0
    for each, other in others.items():
        own, shared, theirs = inner_products(gradients.get(each, other), other)
        apart, size = apart + (own - 2 * shared + theirs if each in gradients else theirs), size + theirs
    return apart <= limit**2 * size
