"""Readies a recorded step for measurements, by replaying it as it was and in a wider dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.results.model import Status
from gradcheck_cli.rounding.formats import FLOAT64, Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, LIMIT_MARGIN, breach_limit
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.values import is_finite, rounding_of
from gradcheck_cli.scan.step.collisions import find_collisions, writes_at_indices
from gradcheck_cli.scan.step.large import inner_products
from gradcheck_cli.scan.step.measuring import Direction, Meter, Move, SlopeReading
from gradcheck_cli.scan.step.ranks import Peers
from gradcheck_cli.scan.step.records import UNRECORDED, StepRecord, Trained, behind, is_unrecorded
from gradcheck_cli.scan.step.replaying import Observer, StepReplay, draws_by_dtype
from gradcheck_cli.scan.step.slopes import Slope, Sum, slope_of
from gradcheck_cli.scan.step.tape import StepTape, is_compiled, is_region
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import Call, Kind, Value, slice_behind
from gradcheck_cli.torch_internals import distributed

# Relative to a parameter's size, the likeliest to resolve first. A longer one sees past hidden rounding.
_STEPS = {64: (1e-6, 1e-4, 1e-2), 32: (1e-3, 1e-4, 1e-2), 16: (3e-2, 1e-1)}
_MOST_IN_FLOAT64_ON_A_GPU = 2**22  # parameters
_LONGEST_ERROR = 200

Result = TypeVar("Result")


class NoReplay(Exception):
    """The step cannot be examined, for this reason."""


def op_key(call: Call) -> str:
    """Returns that of its op in the journal."""
    owner = getattr(call.function, "__self__", None)
    return f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else call.name


@dataclass(frozen=True)
class Perturbation:
    """A move of the parameters, with its readings so far by step size."""

    direction: Direction
    readings: dict[float, SlopeReading] = field(default_factory=dict)


class PreparedStep:
    """A step whose replay has been seen to give the script's own losses, ready for measurements."""

    def __init__(self, scan: ScanContext, record: StepRecord, peers: Peers, on_replay: Callable[[], None]):
        self._scan, self.peers, self._on_replay = scan, peers, on_replay
        self.original = self.record = record
        first = StepReplay(record)
        self.regions = list(filter(is_compiled, first.calls))
        self.rounding: Format = rounding_of(
            dtype
            for call in first.calls
            for dtype in (*call.autocast.values(), *(value.dtype for value in (*call.inputs, *call.outputs)))
            if dtype.itemsize > 1
        )
        try:
            if peers.any(any(map(is_region, first.calls))):
                self.record = self.together(lambda: opened(scan, first))
            self._control()
        except NoReplay:
            if self.record is record and not self.regions:
                raise
            self.record = record  # a compiler draws other random numbers
            self._control()
        if self.record is record and self.regions:
            why = "it could not be replayed uncompiled, so they were judged with the whole step only"
            scan.journal.leave_out("any custom ops in compiled code", Status.NOT_APPLICABLE, why)
        self.is_joint = peers.any(self._talks)
        self.group = peers if self.is_joint else Peers(alone=True)
        self.calls = behind(self.record.losses).calls
        self._has_gpu_draws = self.group.any(any(map(draws_by_dtype, self.calls)))
        self._widen()

    def together(self, work: Callable[[], Result]) -> Result:
        """Returns the result, or raises NoReplay on every rank if any of them fails."""
        result, failure = None, None
        try:
            result = work()
        except NoReplay as error:
            failure = str(error)
        except Exception as error:
            is_too_large = isinstance(error, torch.cuda.OutOfMemoryError)
            if spoils_process(type(error).__name__, str(error)) and not is_too_large:
                raise
            failure = f"its replay raised {type(error).__name__}: {error}".splitlines()[0][:_LONGEST_ERROR]
        if failures := list(filter(None, self.peers.each(failure))):
            raise NoReplay(failures[0])
        return result  # type: ignore[return-value]

    def _control(self) -> None:
        """Replays the step unchanged, which must give the script's losses. `own` is its gradient."""

        def replayed() -> None:
            talked = distributed.communications()
            self.losses, self.own = Meter(StepReplay(self.record), self._on_replay).differentiate()
            self._talks = distributed.communications() != talked
            apart = relative_difference(
                self.losses, [distributed.whole(e.result) for e in self.record.losses]
            )
            self.is_exact = not apart and not self.regions
            if apart > breach_limit(self.rounding, 0.0) / LIMIT_MARGIN:
                raise NoReplay("a replay gives other losses than the script did")

        if self.peers.any(any(map(writes_at_indices, behind(self.record.losses).calls))):
            self.together(lambda: find_collisions(self._scan, StepReplay(self.record)))
        self.together(replayed)

    def _widen(self) -> None:
        on_gpu = sum(each.parameter.numel() for each in self.record.trained if each.parameter.is_cuda)
        is_large = self.peers.any(on_gpu > _MOST_IN_FLOAT64_ON_A_GPU)
        for dtype in (torch.float32,) if is_large else (torch.float64, torch.float32):
            with suppress(NoReplay):
                return self.together(functools.partial(self._try, dtype))
        return self.together(functools.partial(self._try, None))

    def _try(self, dtype: torch.dtype | None) -> None:
        """Replays the step in this dtype, whose gradient `wide` must be near the script's."""
        replay, ops = StepReplay(self.record, dtype, same_draws=False), self._scan.journal.ops
        self.meter = Meter(replay, self._on_replay)
        # In a second derivative, a call's inputs also get gradients from its backward's backward.
        custom = (call for call in replay.calls if call.kind is Kind.CUSTOM and not replay.is_second_order)
        self.watched = {call for call in custom if (op := ops.get(op_key(call))) and not op.communicates}
        losses, self.wide = self.meter.differentiate(self.watched)
        # The script's own dropout masks can be drawn only in its dtypes, whose rounding would drown a short
        # step. So slopes are measured under other masks, and a second replay shows the script's rounding.
        self.precise = self.wide
        if dtype and self._has_gpu_draws:
            self.precise = Meter(StepReplay(self.record, dtype), self._on_replay).differentiate()[1]
        limit = GROSS_ERROR if self.rounding.is_narrow else BEYOND_ROUNDING
        if dtype and not (_is_within(self.precise, self.own, limit) and all(map(is_finite, losses))):
            raise NoReplay("the step gives another gradient in higher precision")
        own_bits = 16 if self.rounding.is_narrow else 64 if self.rounding == FLOAT64 else 32
        self.bits = max(own_bits, torch.finfo(dtype).bits if dtype else 0)
        self.steps: Sequence[float] = _STEPS[self.bits]

    def as_recorded(self, trained: Trained) -> Trained:
        """Returns the same parameter in the step as the script made it, with its regions closed."""
        return next(each for each in self.original.trained if each.parameter is trained.parameter)

    # Measuring

    def reading(self, perturbation: Perturbation, step: float) -> SlopeReading:
        if step not in perturbation.readings:
            perturbation.readings[step] = self.meter.read(perturbation.direction, step)
        return perturbation.readings[step]

    def slope(self, reading: SlopeReading, step: float) -> Slope:
        """Returns that of the losses, summed over the ranks if their replays are joint."""
        ranks = self.group.each(reading.losses)
        return slope_of([Sum.total(samples) for samples in zip(*ranks, strict=True)], step)

    def total(self, number: float) -> float:
        return sum(self.group.each(number))

    def true_slopes(self, direction: Mapping[str, Move], *, same_draws: bool) -> Iterator[Slope]:
        """Yields the losses' slopes with what is detached held fixed, and then with that moving too."""
        dtype, is_other = self.meter.replay.dtype, same_draws and self._has_gpu_draws
        held = StepReplay(self.record, dtype) if is_other else self.meter.replay
        for replay in (held, StepReplay(self.original, dtype, follows_detached=True, same_draws=same_draws)):
            meter = Meter(replay, self._on_replay)
            moves = {each: direction[each.name] for each in replay.record.trained if each.name in direction}
            for step in self.steps[:2]:
                try:
                    reading = meter.read(moves, step)
                except Exception as error:
                    if self.is_joint or spoils_process(type(error).__name__, str(error)):
                        raise
                    return
                yield self.slope(reading, step)


def _is_within(gradients: Mapping[Trained, Tensor], others: Mapping[Trained, Tensor], limit: float) -> bool:
    """Whether the whole gradients differ by no more than this share of the others' norm."""
    apart = size = 0.0
    for each, other in others.items():
        own, shared, theirs = inner_products(gradients.get(each, other), other)
        apart, size = apart + (own - 2 * shared + theirs if each in gradients else theirs), size + theirs
    return apart <= limit**2 * size


class _Opener(Observer):
    def __init__(self, scan: ScanContext, tape: StepTape) -> None:
        self._scan, self._tape = scan, tape

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        self._tape.origin = None if is_region(call) else call.origin
        # The custom ops that the compiler hid are met for the first time.
        with self._scan.watching() if is_compiled(call) else nullcontext():
            yield
        self._tape.origin = call.origin


def opened(scan: ScanContext, replay: StepReplay) -> StepRecord:
    """Returns the same step with the calls inside compiled code and checkpoints, by recording a replay."""
    record, tape = replay.record, StepTape(scan, lambda _: True, opens=True)
    tape.start()
    try:
        with hooks.uncompiled(), replay.running(None, _Opener(scan, tape), with_grad=True) as run:
            roots = tape.roots_of(run.losses)
    finally:
        tape.stop()
    if tape.gave_up:
        raise RuntimeError(tape.gave_up)
    if any(map(is_unrecorded, slice_behind(roots, len(tape.calls)).sources)):
        raise RuntimeError(UNRECORDED)
    values: dict[int, list[Value]] = {}
    for value in dict.fromkeys(each for call in tape.calls for each in (*call.inputs, *call.hidden)):
        values.setdefault(id(value.leaf), []).append(value)

    def in_the_open(old: list[Value]) -> list[Value]:
        return [new for value in old if value in run.leaves for new in values.get(id(run.leaves[value]), ())]

    pairs = zip(record.losses, roots, strict=True)
    losses = [replace(loss, value=root, end=len(tape.calls)) for loss, root in pairs]
    trained = [replace(each, values=in_the_open(each.values)) for each in record.trained]
    return replace(record, losses=losses, trained=trained)
