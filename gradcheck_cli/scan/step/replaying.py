"""Runs a recorded step again, on parameters of its own that may be moved."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.tensors import is_inexact
from gradcheck_cli.scan.live.samples import OpState
from gradcheck_cli.scan.step.large import stored
from gradcheck_cli.scan.step.records import StepRecord, Trained, behind
from gradcheck_cli.scan.step.tape import gradients_with_graph
from gradcheck_cli.scan.step.widening import Widening
from gradcheck_cli.tape.entries import Call, Kind, Value
from gradcheck_cli.tape.replay import call_again, last_uses, placing
from gradcheck_cli.torch_internals import distributed

Inputs = dict[Value, Tensor]
Outputs = tuple[Tensor, ...]
Run = Callable[[], Outputs]
Watch = Callable[[Call, Inputs, Run], Outputs]  # makes each call, and may first swap its inputs for copies
Shift = Callable[[Trained, Tensor], Tensor]  # gets a parameter's whole value, and returns the moved one


def is_silent_write(call: Call) -> bool:
    """Whether it changes a tensor that has a gradient, without autograd's knowledge."""
    written = [value for value in call.written if value.owner.requires_grad]
    return call.kind is Kind.PLAIN and any(not (call.has_grad and value.requires_grad) for value in written)


def draws_by_dtype(call: Call) -> bool:
    """Whether it would draw other random numbers in another dtype, as a GPU's kernels do."""
    return bool(call.generators) and any(value.device.type == "cuda" for value in call.inputs)


def add_gradient(gradients: dict[Trained, Tensor], trained: Trained, part: Tensor) -> None:
    earlier = gradients.get(trained)
    gradients[trained] = part if earlier is None else earlier + part.to(earlier.device)


class StepReplay:
    """A step's forward in the script's own dtypes, or in `dtype` wherever a call takes that."""

    def __init__(
        self,
        record: StepRecord,
        on_replay: Callable[[], None],
        dtype: torch.dtype | None = None,
        *,
        follows_detached: bool = False,
        same_draws: bool = True,
    ):
        """With `same_draws`, a call whose random numbers depend on its dtype keeps that dtype."""
        self.record, self.dtype, self._on_replay = record, dtype, on_replay
        self._follows_detached, self._same_draws = follows_detached, same_draws
        self._calls = behind(record.losses, follows_detached=follows_detached).calls
        self.is_second_order = any(call.function is gradients_with_graph for call in self._calls)
        self.refuse_wide: set[str] = set()  # names of the calls that refuse the wider dtype
        self._last_uses = last_uses(self._calls, [loss.value for loss in record.losses])
        self._now = OpState(Reach(*(each for c in self._calls if c.state for each in c.state.holders)))
        self._sources: Inputs = {}  # on their own device, as far as it has room
        self._values: Inputs = {}
        self.leaves: Inputs = {}  # that stand for the parameters in the run that is under way

    @contextmanager
    def running(self, watch: Watch, shift: Shift | None = None) -> Iterator[list[Tensor]]:
        """Yields the losses. Unless the parameters are shifted they have a graph, for a backward inside."""
        self._on_replay()
        self._watch, self._shift, self._widening = watch, shift, Widening(self.dtype)
        needs_graph = not shift or self.is_second_order or any(call.uncompiled for call in self._calls)
        pending, losses = deque(self._calls), []
        try:
            with self._widening.in_force(), torch.set_grad_enabled(needs_graph):
                for loss in self.record.losses:
                    while pending and pending[0].position < loss.end:
                        self._make(pending.popleft())
                    losses.append(self._read(loss.value).clone())
                self._values = {}
                yield losses
        finally:
            self._values, self.leaves = {}, {}
            self._now.restore()

    def differentiate(self, watch: Watch) -> tuple[list[Tensor], dict[Trained, Tensor]]:
        """Returns the losses, and the whole gradient of each parameter that autograd gives one."""
        record, gradients = self.record, dict[Trained, Tensor]()
        # A wider forward without its checkpoints may not fit beside the model.
        is_on_gpu = any(
            e.parameter.is_cuda and not distributed.is_sharded(e.parameter) for e in record.trained
        )
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (stored(tensor.detach()), tensor.device), lambda saved: saved[0].to(saved[1])
        )
        with saving if is_on_gpu else nullcontext(), self.running(watch) as losses:
            results = [distributed.whole(y).cpu() for y in losses]
            pairs = zip(losses, record.losses, strict=True)
            if pulled := [(y, loss.cotangent.to(y.device, y.dtype)) for y, loss in pairs if y.requires_grad]:
                torch.autograd.backward(*zip(*pulled, strict=True))  # type: ignore[arg-type]
            for value, leaf in self.leaves.items():
                if leaf.grad is not None:
                    add_gradient(gradients, record.owners[value], stored(distributed.whole(leaf.grad)))
                    leaf.grad = None
        return results, gradients

    def _read(self, value: Value) -> Tensor:
        if self._follows_detached and value.frozen_from in self._values:
            return self._values[value.frozen_from].detach().clone().requires_grad_(value.requires_grad)
        if value not in self._values:
            self._values[value] = self._source(value)
        return self._values[value]

    def _source(self, value: Value) -> Tensor:
        """Returns this run's own tensor for a parameter or a constant."""
        assert value.saved is not None
        is_shared = value.saved.device == value.device and value.device.type != "cpu"  # a frozen weight
        if self._shift and not is_shared and value not in self._sources:  # many more such replays will follow
            self._sources[value] = stored(value.saved, value.device)
        tensor = self._widening(self._sources.get(value, value.saved).to(value.device, copy=not is_shared))
        trained = self.record.owners.get(value)
        if trained and self._shift:
            tensor = distributed.sharded_like(self._shift(trained, distributed.whole(tensor)), tensor)
        if value.leaf is not None and torch.is_grad_enabled():
            tensor = tensor.detach().requires_grad_()
            if trained:
                self.leaves[value] = tensor
        return tensor

    def _make(self, call: Call) -> None:
        # A write over a finished loss, such as a sum over the ranks for a log, is in no derivative.
        if self._shift and is_silent_write(call) and not call.inputs[0].owner.shape:
            return
        own = {value: self._read(value) for value in call.operands}
        outputs = self._make_wide(call, own)
        if outputs is None:
            with self._widening.suspended():
                narrow = {value: _in_own_dtype(value, tensor) for value, tensor in own.items()}
                # Widened here, so that the cast's backward stays narrow.
                outputs = tuple(map(self._widening, self._call(call, call, narrow, own)))
        for value, output in zip(call.outputs, outputs, strict=True):
            if value.producer is call:
                self._values[value] = _laid_out(value, self._widening(output)) if self.dtype else output
        for value in self._last_uses[call]:
            self._values.pop(value, None)

    def _make_wide(self, call: Call, inputs: Inputs) -> Outputs | None:
        """Returns None if the call must keep the script's dtypes."""
        keeps_draws = draws_by_dtype(call) and (self._same_draws or call.kind is Kind.CUSTOM)
        stays_compiled = call.uncompiled and not self._follows_detached
        if self.dtype is None or keeps_draws or stays_compiled or call.name in self.refuse_wide:
            return None
        wide = replace(call, autocast={}) if call.autocast else call
        if (outputs := attempt(lambda: self._call(call, wide, dict(inputs), inputs))) is None:
            self.refuse_wide.add(call.name)
        return outputs

    def _call(self, call: Call, made_as: Call, given: Inputs, own: Inputs) -> Outputs:
        """Makes the call under the watch. What it writes to a copy among `given` also goes to `own`."""
        if call.state and call.state.saved:
            call.state.saved.restore()
        place = placing(call, call.state.reach) if call.hidden and call.state else None
        outputs = self._watch(call, given, functools.partial(call_again, made_as, given, place))
        for value in call.written:
            if given[value] is not own[value]:
                with nullcontext() if call.has_grad else torch.no_grad():
                    own[value].copy_(given[value])
        return outputs


def _in_own_dtype(value: Value, tensor: Tensor) -> Tensor:
    return tensor.to(value.dtype) if is_inexact(tensor) and tensor.dtype != value.dtype else tensor


def _laid_out(value: Value, tensor: Tensor) -> Tensor:
    """Restores the recorded strides. A wider dtype may take a kernel whose layout a later view refuses."""
    strides = value.strides
    if value.base or not strides or 0 in strides or tensor.stride() == strides or type(tensor) is not Tensor:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
