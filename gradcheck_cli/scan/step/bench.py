"""Readies one recorded step for measurements: the control, the widest dtype that works, and the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.rounding.formats import FLOAT64, Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, LIMIT_MARGIN, breach_limit
from gradcheck_cli.scan.live.ledger import Ledger
from gradcheck_cli.scan.live.values import is_finite, rounding_of
from gradcheck_cli.scan.step.large import inner_products
from gradcheck_cli.scan.step.measuring import Direction, Meter, Move, SlopeReading
from gradcheck_cli.scan.step.opening import opened
from gradcheck_cli.scan.step.peers import Peers
from gradcheck_cli.scan.step.records import StepRecord, Trained, behind
from gradcheck_cli.scan.step.replaying import StepReplay, draws_by_dtype
from gradcheck_cli.scan.step.slopes import Slope, Sum, slope_of
from gradcheck_cli.scan.step.tape import is_compiled, is_region
from gradcheck_cli.tape.entries import Call, Kind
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
class Probe:
    """One direction's readings, by step."""

    direction: Direction
    readings: dict[float, SlopeReading] = field(default_factory=dict)


class Bench:
    """A step whose replay has been seen to give the script's own losses, ready for measurements."""

    def __init__(self, ledger: Ledger, record: StepRecord, peers: Peers, on_replay: Callable[[], None]):
        self._ledger, self.peers, self._on_replay = ledger, peers, on_replay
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
                self.record = self.together(lambda: opened(ledger, first))
            self._control()
        except NoReplay:
            if self.record is record and not self.regions:
                raise
            self.record = record  # a compiler draws other random numbers
            self._control()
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
            if spoils_process(type(error).__name__, str(error)) and not isinstance(
                error, torch.cuda.OutOfMemoryError
            ):
                raise
            failure = f"its replay raised {type(error).__name__}: {error}".splitlines()[0][:_LONGEST_ERROR]
        if failures := list(filter(None, self.peers.each(failure))):
            raise NoReplay(failures[0])
        return result  # type: ignore[return-value]

    def _control(self) -> None:
        def replayed() -> None:
            talked = distributed.communications()
            losses, self.own = Meter(StepReplay(self.record), self._on_replay).differentiate()
            self._talks = distributed.communications() != talked
            self.losses = losses
            apart = relative_difference(
                losses, [distributed.whole(each.result) for each in self.record.losses]
            )
            self.is_exact = not apart and not self.regions
            if apart > breach_limit(self.rounding, 0.0) / LIMIT_MARGIN:
                raise NoReplay("a replay gives other losses than the script did")

        self.together(replayed)

    def _widen(self) -> None:
        trained = self.record.trained
        is_large = (
            sum(each.parameter.numel() for each in trained if each.parameter.is_cuda)
            > _MOST_IN_FLOAT64_ON_A_GPU
        )
        dtypes = [torch.float32, None] if self.peers.any(is_large) else [torch.float64, torch.float32, None]
        for dtype in dtypes:
            try:
                return self.together(lambda dtype=dtype: self._try(dtype))  # type: ignore[misc]
            except NoReplay:
                if dtype is None:
                    raise
        return None

    def _try(self, dtype: torch.dtype | None) -> None:
        replay, ops = StepReplay(self.record, dtype, same_draws=False), self._ledger.journal.ops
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
            raise NoReplay("a replay in higher precision gives another gradient")
        own_bits = 16 if self.rounding.is_narrow else 64 if self.rounding == FLOAT64 else 32
        self.bits = max(own_bits, torch.finfo(dtype).bits if dtype else 0)
        self.steps: Sequence[float] = _STEPS[self.bits]

    def as_recorded(self, trained: Trained) -> Trained:
        """Returns the same parameter in the step as the script made it, with its regions closed."""
        return next(each for each in self.original.trained if each.parameter is trained.parameter)

    # Measuring

    def reading(self, probe: Probe, step: float) -> SlopeReading:
        if step not in probe.readings:
            probe.readings[step] = self.meter.read(probe.direction, step)
        return probe.readings[step]

    def slope(self, reading: SlopeReading, step: float) -> Slope:
        """Returns that of the losses, summed over the ranks if their replays are joint."""
        ranks = self.group.each(reading.losses)
        return slope_of([Sum.total(samples) for samples in zip(*ranks, strict=True)], step)

    def total(self, number: float) -> float:
        return sum(self.group.each(number))

    def true_slopes(self, direction: Mapping[str, Move], *, same_draws: bool) -> Iterator[Slope]:
        """Yields the losses' slopes with what is detached held fixed, and then with that moving too."""
        dtype = self.meter.replay.dtype
        for record, follows in ((self.record, False), (self.original, True)):
            replay = StepReplay(record, dtype, follows_detached=follows, same_draws=same_draws)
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
