"""Moves the parameters, and measures the slope of the losses and of each watched call.

For a call y = f(x) with cotangent u and gradient g, the sum u·y - g·x stays put to first order if the
backward is right, whatever kinks and noise the other calls add to x. So each call is judged by itself.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, is_inexact
from gradcheck_cli.scan.live.values import excerpt
from gradcheck_cli.scan.step.large import inner_products, stored
from gradcheck_cli.scan.step.records import Trained
from gradcheck_cli.scan.step.replaying import Inputs, Observer, StepReplay, add_gradient
from gradcheck_cli.scan.step.slopes import OFFSETS, Slope, Sum, slope_of
from gradcheck_cli.tape.entries import Call, Value
from gradcheck_cli.torch_internals import distributed, graph, not_intercepting

_MOST_KEPT = 2**16  # entries
_LEAST_SIZE = 0.01  # of a parameter's entries, for one that starts at zero


@dataclass(frozen=True)
class Move:
    """How one parameter moves: each entry by the same amount, up or down."""

    signs: Tensor
    size: float

    @classmethod
    def along(cls, trained: Trained, pattern: Tensor) -> Move:
        value = distributed.whole(trained.values[0].saved) if trained.values else torch.zeros(1)
        entries = excerpt(as_real(value)).float().nan_to_num_(0.0, 0.0, 0.0)
        size = max(float(entries.norm()) / max(1, len(entries)) ** 0.5, _LEAST_SIZE)
        return cls(as_real(pattern).sign().to(trained.parameter.device, torch.int8), size)

    def at_random(self, seed: str) -> Move:
        generator = torch.Generator(self.signs.device).manual_seed(zlib.crc32(seed.encode()))
        return Move(torch.empty_like(self.signs).random_(2, generator=generator) * 2 - 1, self.size)

    def slope(self, gradient: Tensor | None) -> float:
        return 0.0 if gradient is None else self.size * inner_products(gradient, self.signs)[1]

    def applied(self, value: Tensor, amount: float) -> Tensor:
        moved = value.detach().clone()
        as_real(moved).add_(self.signs, alpha=amount * self.size)
        return moved


Direction = Mapping[Trained, Move]


@dataclass
class Flow:
    """What went through one call in the backward."""

    device: torch.device
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # by output
    gradients: dict[Value, Tensor] = field(default_factory=dict)
    unmoved: dict[Value | int, Tensor] = field(default_factory=dict)  # its small inputs and outputs
    change: float = math.inf  # from its first input to its first output, relative to that input

    def move_back(self) -> None:
        """Returns its tensors to their GPU, which has more room once the backward is over."""
        self.cotangents = {at: stored(u, self.device) for at, u in self.cotangents.items()}
        self.gradients = {value: stored(g, value.device) for value, g in self.gradients.items()}

    def weighed(self, key: Value | int, weights: Tensor, values: Tensor) -> Sum:
        """The first values that it gets must be the unmoved ones."""
        if key not in self.unmoved and values.numel() <= _MOST_KEPT:
            self.unmoved[key] = values.detach().clone()
        return Sum.of(weights, values, self.unmoved.get(key))

    @property
    def passes_straight_through(self) -> bool:
        """Whether an input's gradient is the cotangent, wherever it is not zero."""
        if (u := self.cotangents.get(0)) is None:
            return False
        alike = (g.to(u.device) for g in self.gradients.values() if g.shape == u.shape)
        return any(bool(((g == u) | (g == 0)).all()) for g in alike)


@dataclass(frozen=True)
class Balance:
    """One call's slope by finite differences, against the slope that its backward gives."""

    gap: Slope  # the call's measured slope less its backward's
    claimed: list[Slope]  # the backward's, through each input

    @property
    def scale(self) -> float:
        return sum(max(abs(each.value), each.spread) for each in self.claimed) + abs(self.gap.value)

    @property
    def through_backward(self) -> float:
        return sum(each.value for each in self.claimed)


@dataclass(frozen=True)
class SlopeReading:
    losses: list[Sum]  # at OFFSETS
    calls: dict[Call, Balance]


class _FlowRecorder(Observer):
    """Gives each watched call inputs of its own, so that their gradients are that call's alone."""

    def __init__(self, watched: Collection[Call]) -> None:
        self._watched = watched
        self.flows: dict[Call, Flow] = {}
        self.leaves: list[tuple[Flow, Value, Tensor]] = []
        self._first: Tensor | None = None

    def before(self, call: Call, inputs: Inputs) -> Inputs:
        if call not in self._watched or not all(map(graph.is_plain, inputs.values())):
            return inputs
        flow = self.flows[call] = Flow((call.outputs or call.inputs)[0].device)
        given = dict(inputs)
        for value, tensor in inputs.items():
            if tensor.requires_grad and tensor.is_leaf:  # its backward may fill `.grad` itself
                given[value] = tensor.detach().requires_grad_()
                self.leaves.append((flow, value, given[value]))
            elif tensor.requires_grad:
                given[value] = copy = tensor.clone()
                assert copy.grad_fn
                copy.grad_fn.register_prehook(functools.partial(_keep, flow.gradients, value, 0))
        self._first = next((tensor for tensor in inputs.values() if tensor.requires_grad), None)
        return given

    def after(self, call: Call, outputs: list[Tensor]) -> None:
        if flow := self.flows.get(call):
            for at, output in enumerate(outputs):
                if output.grad_fn:
                    output.grad_fn.register_prehook(
                        functools.partial(_keep, flow.cotangents, at, output.output_nr)
                    )
            flow.change = _change(self._first, outputs[0]) if outputs else math.inf


def _keep(store: dict, key: object, slot: int, given: tuple[Tensor | None, ...]) -> None:  # type: ignore[type-arg]
    if (tensor := given[slot]) is not None:
        store[key] = stored(distributed.whole(tensor), copy=True)


def _change(first: Tensor | None, second: Tensor) -> float:
    if first is None or first.shape != second.shape or not is_inexact(second):
        return math.inf
    with torch.no_grad():
        if bool((first == first.flatten()[:1]).all()):  # many functions leave a 0 or a 1 as it is
            return math.inf
        return float((first - second).norm()) / (float(first.norm()) or math.nan)


class _Sums(Observer):
    def __init__(self, flows: Mapping[Call, Flow]) -> None:
        self._flows = flows
        self.inputs: dict[Call, list[Sum]] = {}
        self.outputs: dict[Call, list[Sum]] = {}
        self._first: Tensor | None = None

    def before(self, call: Call, inputs: Inputs) -> Inputs:
        if not (flow := self._flows.get(call)):
            return inputs
        self._first = next((inputs[value] for value in inputs if value in flow.gradients), None)
        with not_intercepting():
            self.inputs[call] = [
                flow.weighed(value, gradient, inputs[value]) for value, gradient in flow.gradients.items()
            ]
        # As in the backward's replay, it cannot overwrite what other calls read.
        return {v: t.clone() if v in flow.gradients and v.leaf is None else t for v, t in inputs.items()}

    def after(self, call: Call, outputs: list[Tensor]) -> None:
        if flow := self._flows.get(call):
            with not_intercepting():
                if not flow.change:  # with weights of zero, a residual layer is the identity too
                    flow.change = _change(self._first, outputs[0])
                self.outputs[call] = [flow.weighed(at, u, outputs[at]) for at, u in flow.cotangents.items()]


class Meter:
    """Makes a step's replays: one with a backward, and then any number with moved parameters."""

    def __init__(self, replay: StepReplay, on_replay: Callable[[], None]) -> None:
        self.replay, self._on_replay = replay, on_replay
        self.flows: dict[Call, Flow] = {}
        self._unmoved: tuple[Sum, _Sums] | None = None

    def differentiate(self, watched: Collection[Call] = ()) -> tuple[list[Tensor], dict[Trained, Tensor]]:
        """Returns the losses and the gradients that autograd gives, and keeps the watched calls' flows."""
        self._on_replay()
        replay, recorder = self.replay, _FlowRecorder(watched)
        # A wider forward without its checkpoints may not fit beside the model.
        is_on_gpu = any(
            each.parameter.is_cuda and not distributed.is_sharded(each.parameter)
            for each in replay.record.trained
        )
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (stored(tensor.detach()), tensor.device), lambda saved: saved[0].to(saved[1])
        )
        with saving if is_on_gpu else nullcontext(), replay.running(None, recorder, with_grad=True) as run:
            losses = [distributed.whole(loss).cpu() for loss in run.losses]
            gradients = replay.backward(run)
        owners = {value: each for each in replay.record.trained for value in each.values}
        for flow, value, leaf in recorder.leaves:
            if leaf.grad is not None:
                flow.gradients[value], leaf.grad = stored(distributed.whole(leaf.grad)), None
                if owner := owners.get(value):
                    add_gradient(gradients, owner, flow.gradients[value])
        self.flows, self._unmoved = (
            {call: flow for call, flow in recorder.flows.items() if flow.cotangents},
            None,
        )
        return losses, gradients

    def runs_modules(self, call: Call) -> bool:
        """Whether it gives gradients to parameters that it reads through a module."""
        return any(value in self.flows[call].gradients for value in call.hidden)

    def _at(self, direction: Direction, amount: float) -> tuple[Sum, _Sums]:
        def shift(trained: Trained, value: Tensor) -> Tensor:
            return direction[trained].applied(value, amount) if trained in direction else value

        self._on_replay()
        sums = _Sums(self.flows)
        with self.replay.running(shift, sums, with_grad=False) as run, not_intercepting():
            pairs = zip(self.replay.record.losses, run.losses, strict=True)
            weighted = [Sum.of(distributed.whole(loss.cotangent), distributed.whole(y)) for loss, y in pairs]
        return Sum.total(weighted), sums

    def read(self, direction: Direction, step: float) -> SlopeReading:
        if not self._unmoved:
            for flow in self.flows.values():
                flow.move_back()
            self._unmoved = self._at({}, 0.0)
        points = [self._at(direction, offset * step) if offset else self._unmoved for offset in OFFSETS]
        calls = {}
        for call in self.flows:
            inputs = [[Sum.total([each]) for each in sums.inputs[call]] for _, sums in points]
            outputs = [sums.outputs[call] for _, sums in points]
            gaps = [Sum.total([*ys, -Sum.total(xs)]) for xs, ys in zip(inputs, outputs, strict=True)]
            claimed = [slope_of(samples, step) for samples in zip(*inputs, strict=True)]
            calls[call] = Balance(slope_of(gaps, step), claimed)
        return SlopeReading([loss for loss, _ in points], calls)
