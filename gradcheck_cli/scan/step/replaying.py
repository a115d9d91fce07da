"""Runs a recorded step again, on parameters of its own that may be moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.tensors import is_inexact
from gradcheck_cli.scan.live.samples import OpState
from gradcheck_cli.scan.step.large import stored
from gradcheck_cli.scan.step.records import Loss, StepRecord, Trained, behind
from gradcheck_cli.scan.step.tape import is_compiled, is_differentiation
from gradcheck_cli.scan.step.widening import Widening
from gradcheck_cli.tape.entries import Call, Kind, Value, mapped, tensors_in
from gradcheck_cli.tape.replay import as_recorded, before_backward
from gradcheck_cli.torch_internals import distributed

Shift = Callable[[Trained, Tensor], Tensor]  # gets a parameter's whole value, and returns the moved one
Inputs = dict[Value, Tensor]


class Observer:
    """Sees the calls of one replay."""

    def before(self, call: Call, inputs: Inputs) -> Inputs:
        """Returns what the call is to get."""
        return inputs

    def after(self, call: Call, outputs: list[Tensor]) -> None:
        pass

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        yield


@dataclass
class Replayed:
    losses: list[Tensor] = field(default_factory=list)
    leaves: dict[Value, Tensor] = field(default_factory=dict)  # for the trained parameters


def is_silent_write(call: Call) -> bool:
    """Whether it changes a tensor that has a gradient, without autograd's knowledge."""
    written = [value for value in call.inputs if call in value.owner.writes and value.owner.requires_grad]
    return call.kind is Kind.PLAIN and any(not (call.has_grad and value.requires_grad) for value in written)


def draws_by_dtype(call: Call) -> bool:
    """Whether it would draw other random numbers in another dtype, as a GPU's kernels do."""
    return bool(call.generators) and any(value.device.type == "cuda" for value in call.inputs)


def add_gradient(gradients: dict[Trained, Tensor], trained: Trained, part: Tensor) -> None:
    earlier = gradients.get(trained)
    gradients[trained] = part if earlier is None else earlier + part.to(earlier.device)


class StepReplay:
    def __init__(
        self,
        record: StepRecord,
        dtype: torch.dtype | None = None,
        *,
        follows_detached: bool = False,
        same_draws: bool = True,
    ):
        """With `same_draws`, a call whose random numbers depend on its dtype keeps that dtype."""
        self.record, self.dtype = record, dtype
        self._follows_detached, self._same_draws = follows_detached, same_draws
        self._sources: dict[Value, Tensor] = {}  # on their own device, as far as it has room
        self.calls = behind(record.losses, follows_detached=follows_detached).calls
        self.is_second_order = any(map(is_differentiation, self.calls))
        self.refuse_wide: set[str] = set()  # names of the calls that refuse the wider dtype
        self._trained = {value: each for each in record.trained for value in each.values}
        self._ends: dict[Call | None, list[Loss]] = defaultdict(list)  # each loss follows its last call
        for loss in record.losses:
            self._ends[max(behind([loss]).calls, key=lambda c: c.position, default=None)].append(loss)
        last = {self._in_place_of(v): call for call in self.calls for v in (*call.inputs, *call.hidden)}
        self._last_uses: dict[Call, list[Value]] = defaultdict(list)
        for value, call in last.items():
            if all(value is not loss.value for loss in record.losses):
                self._last_uses[call].append(value)
        self._now = OpState(
            Reach(*(each for call in self.calls if call.state for each in call.state.holders))
        )
        self._places = {
            call: call.state.reach.substitution(value.leaf for value in call.hidden)
            for call in self.calls
            if call.hidden and call.state
        }

    def _in_place_of(self, value: Value) -> Value:
        return value.frozen_from if self._follows_detached and value.frozen_from else value

    @contextmanager
    def running(self, shift: Shift | None, observer: Observer, *, with_grad: bool) -> Iterator[Replayed]:
        """Yields the finished forward. A backward belongs inside, while modules hold its parameters."""
        needs_graph = self.is_second_order or any(map(is_compiled, self.calls))
        with ExitStack() as stack:
            stack.callback(self._now.restore)
            for reach in {call.state.reach for call in self.calls if call.state}:
                stack.callback(reach.restore)
            widening = Widening(self.dtype)
            stack.enter_context(widening.in_force())
            stack.enter_context(torch.set_grad_enabled(with_grad or needs_graph))
            yield _ReplayedForward(self, widening, shift, observer).run()

    def backward(self, run: Replayed) -> dict[Trained, Tensor]:
        """Returns the whole gradient of each parameter that gets one."""
        pairs = zip(run.losses, self.record.losses, strict=True)
        pulled = [(y, loss.cotangent.to(y.device, y.dtype)) for y, loss in pairs if y.requires_grad]
        if pulled:
            torch.autograd.backward(*zip(*pulled, strict=True))  # type: ignore[arg-type]
        gradients: dict[Trained, Tensor] = {}
        for value, leaf in run.leaves.items():
            if leaf.grad is not None:
                add_gradient(gradients, self._trained[value], stored(distributed.whole(leaf.grad)))
                leaf.grad = None
        return gradients


class _ReplayedForward:
    def __init__(self, replay: StepReplay, widening: Widening, shift: Shift | None, observer: Observer):
        self._replay, self._widening, self._shift, self._observer = replay, widening, shift, observer
        self._values: dict[Value, Tensor] = {}
        self._run = Replayed()

    def run(self) -> Replayed:
        replay, losses = self._replay, dict[Loss, Tensor]()
        for call in (None, *replay.calls):
            if call and not self._only_logs(call):
                self._make(call)
            losses |= {loss: self._read(loss.value).clone() for loss in replay._ends.get(call, ())}
            for value in replay._last_uses.get(call, ()) if call else ():
                self._values.pop(value, None)
        self._run.losses = [losses[loss] for loss in replay.record.losses]
        return self._run

    def _only_logs(self, call: Call) -> bool:
        """Whether it writes over a finished loss, as a sum over the ranks does. That is in no derivative."""
        return self._shift is not None and is_silent_write(call) and not call.inputs[0].owner.shape

    def _read(self, value: Value) -> Tensor:
        if (made := self._replay._in_place_of(value)) is not value and made in self._values:
            return self._values[made].detach().clone().requires_grad_(value.requires_grad)
        if value not in self._values:
            self._values[value] = self._source(value)
        return self._values[value]

    def _source(self, value: Value) -> Tensor:
        assert value.saved is not None
        is_shared = value.saved.device == value.device and value.device.type != "cpu"  # a frozen weight
        sources = self._replay._sources
        if self._shift and not is_shared and value not in sources:  # many more such replays will follow
            sources[value] = stored(value.saved, value.device)
        tensor = self._widening(sources.get(value, value.saved).to(value.device, copy=not is_shared))
        trained = self._replay._trained.get(value)
        if trained and self._shift:
            tensor = distributed.sharded_like(self._shift(trained, distributed.whole(tensor)), tensor)
        if value.leaf is not None and torch.is_grad_enabled():
            tensor = tensor.detach().requires_grad_()
            if trained:
                self._run.leaves[value] = tensor
        return tensor

    def _make(self, call: Call) -> None:
        own = {value: self._read(value) for value in (*call.inputs, *call.hidden)}
        is_wide = self._widening.dtype is not None
        keeps_draws = draws_by_dtype(call) and (self._replay._same_draws or call.kind is Kind.CUSTOM)
        outputs = None
        if is_wide and not (keeps_draws or (is_compiled(call) and not self._replay._follows_detached)):
            outputs = self._try_wide(call, own)
        if outputs is None:
            with self._widening.suspended():
                narrow = {value: _in_own_dtype(value, tensor) for value, tensor in own.items()}
                outputs = self._call(call, narrow, is_wide=False)
                for value in _written_by(call):
                    if narrow[value] is not own[value]:
                        own[value].copy_(narrow[value])
                outputs = list(map(self._widening, outputs))  # here, so that the cast's backward stays narrow
        for value, output in zip(call.outputs, outputs, strict=True):
            if value.producer is call:
                self._values[value] = _laid_out(value, self._widening(output)) if is_wide else output

    def _try_wide(self, call: Call, inputs: Inputs) -> list[Tensor] | None:
        refused = self._replay.refuse_wide
        outputs = None if call.name in refused else attempt(lambda: self._call(call, inputs, is_wide=True))
        if outputs is None:
            refused.add(call.name)
        return outputs

    def _call(self, call: Call, inputs: Inputs, *, is_wide: bool) -> list[Tensor]:
        if call.state and call.state.state:
            call.state.state.restore()
        given = self._observer.before(call, inputs)
        place = self._placing(call, given)
        place()
        args, kwargs = mapped((call.args, call.kwargs), Value, given.__getitem__)
        with self._observer.around(call), as_recorded(call, with_autocast=not is_wide):
            result = call.function(*args, **kwargs)
            if distributed.is_collective(call.function) and result is not None:
                result.wait()
            outputs = tensors_in(result)
            self._observer.after(call, outputs)
            for value in _written_by(call):
                if given[value] is not inputs[value]:
                    inputs[value].copy_(given[value])
        before_backward(outputs if call.hidden else (), place)
        return outputs

    def _placing(self, call: Call, given: Inputs) -> Callable[[], None]:
        substitute = self._replay._places.get(call)
        stand_ins = {id(value.leaf): given[value] for value in call.hidden}
        return lambda: substitute and substitute(stand_ins)


def _written_by(call: Call) -> list[Value]:
    if call.kind is Kind.PLAIN:
        return [value for value in call.inputs[:1] if call in value.owner.writes]
    return [value for value in call.inputs if call in value.owner.writes]


def _in_own_dtype(value: Value, tensor: Tensor) -> Tensor:
    return tensor.to(value.dtype) if is_inexact(tensor) and tensor.dtype != value.dtype else tensor


def _laid_out(value: Value, tensor: Tensor) -> Tensor:
    """A wider dtype may take another kernel with another layout, which a later view would refuse."""
    strides = value.strides
    if value.base or not strides or 0 in strides or tensor.stride() == strides or type(tensor) is not Tensor:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
