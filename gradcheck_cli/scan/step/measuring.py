"""Moves the parameters, and measures the slope of the losses and of each watched call.

For a call y = f(x) with cotangent u and gradient g, the sum u·y - g·x stays put to first order if the
backward is right, whatever kinks and noise the other calls add to x. So each call is judged by itself.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, is_inexact
from gradcheck_cli.scan.live.values import excerpt
from gradcheck_cli.scan.step.large import inner_products, stored
from gradcheck_cli.scan.step.ranks import Peers
from gradcheck_cli.scan.step.records import Trained
from gradcheck_cli.scan.step.replaying import Inputs, Outputs, Run, StepReplay, add_gradient
from gradcheck_cli.scan.step.slopes import OFFSETS, Slope, Sum, slope_of
from gradcheck_cli.tape.entries import Call, Value
from gradcheck_cli.torch_internals import distributed, graph, not_intercepting

_MOST_KEPT = 2**16  # entries
_LEAST_SIZE = 0.01  # of a parameter's entries, for one that starts at zero


@dataclass(frozen=True)
class ParameterMove:
    """How one parameter moves: each entry by the same amount, up or down."""

    signs: Tensor
    size: float

    @classmethod
    def along(cls, trained: Trained, pattern: Tensor) -> ParameterMove:
        value = torch.zeros(1) if trained.numbers is None else distributed.whole(trained.numbers)
        entries = excerpt(as_real(value)).float().nan_to_num_(0.0, 0.0, 0.0)
        size = max(float(entries.norm()) / max(1, len(entries)) ** 0.5, _LEAST_SIZE)
        return cls(as_real(pattern).sign().to(trained.parameter.device, torch.int8), size)

    def at_random(self, seed: str) -> ParameterMove:
        generator = torch.Generator(self.signs.device).manual_seed(zlib.crc32(seed.encode()))
        return ParameterMove(torch.empty_like(self.signs).random_(2, generator=generator) * 2 - 1, self.size)

    def slope(self, gradient: Tensor | None) -> float:
        return 0.0 if gradient is None else self.size * inner_products(gradient, self.signs)[1]

    def applied(self, value: Tensor, amount: float) -> Tensor:
        moved = value.detach().clone()
        as_real(moved).add_(self.signs, alpha=amount * self.size)
        return moved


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
class Reading:
    """The slopes in one direction, at one step size."""

    losses: Slope  # summed over the ranks, if their replays are joint
    calls: dict[Call, Balance]


@dataclass(frozen=True)
class StepDirection:
    """A move of some parameters, with its readings so far by step size."""

    moves: Mapping[Trained, ParameterMove]
    readings: dict[float, Reading] = field(default_factory=dict)


class _Sums(NamedTuple):
    inputs: list[Sum]  # g·x, for each
    outputs: list[Sum]  # u·y


class Flow:
    """What went through one call in the backward: u and g."""

    def __init__(self) -> None:
        self.cotangents: dict[int, Tensor] = {}  # by output
        self.gradients: Inputs = {}
        self.leaves: Inputs = {}  # its own, since its backward may fill `.grad` itself
        self.change = math.inf  # from its first input to its first output, relative to that input
        self._unmoved: dict[Value | int, Tensor] = {}  # its small inputs and outputs

    def record(self, inputs: Inputs, run: Run) -> Outputs:
        """Makes the call on inputs of its own, so that their gradients are that call's alone."""
        first = next((tensor for tensor in inputs.values() if tensor.requires_grad), None)
        for value, tensor in inputs.items():
            if tensor.requires_grad and tensor.is_leaf:
                inputs[value] = self.leaves[value] = tensor.detach().requires_grad_()
            elif tensor.requires_grad:
                inputs[value] = tensor.clone()
                _keep_gradient(inputs[value], self.gradients, value)
        outputs = run()
        for at, output in enumerate(outputs):
            _keep_gradient(output, self.cotangents, at)
        self.change = _change(first, outputs)
        return outputs

    def weigh(self, inputs: Inputs, run: Run) -> tuple[Outputs, _Sums]:
        """Makes the call, and sums its inputs and outputs. The first time, they must be the unmoved ones."""
        first = next((inputs[value] for value in inputs if value in self.gradients), None)
        with not_intercepting():
            before = [self._sum(value, gradient, inputs[value]) for value, gradient in self.gradients.items()]
        # As in the backward's replay, it cannot overwrite what other calls read.
        inputs |= {value: inputs[value].clone() for value in self.gradients if value.leaf is None}
        outputs = run()
        with not_intercepting():
            self.change = self.change or _change(first, outputs)  # a residual layer may start as the identity
            return outputs, _Sums(
                before, [self._sum(at, u, outputs[at]) for at, u in self.cotangents.items()]
            )

    def _sum(self, key: Value | int, weights: Tensor, values: Tensor) -> Sum:
        if key not in self._unmoved and values.numel() <= _MOST_KEPT:
            self._unmoved[key] = values.detach().clone()
        return Sum.of(weights, values, self._unmoved.get(key))

    @property
    def passes_straight_through(self) -> bool:
        """Whether an input's gradient is the cotangent, wherever it is not zero."""
        if (u := self.cotangents.get(0)) is None:
            return False
        alike = (g.to(u.device) for g in self.gradients.values() if g.shape == u.shape)
        return any(bool(((g == u) | (g == 0)).all()) for g in alike)


def _keep_gradient(tensor: Tensor, store: dict[Any, Tensor], key: object) -> None:
    """Has the backward keep the tensor's gradient, whatever is later written over that tensor."""
    slot = tensor.output_nr

    def keep(given: tuple[Tensor | None, ...]) -> None:
        if given[slot] is not None:
            store[key] = stored(distributed.whole(given[slot]), copy=True)

    if tensor.grad_fn:
        tensor.grad_fn.register_prehook(keep)


@torch.no_grad()
def _change(first: Tensor | None, outputs: Outputs) -> float:
    if first is None or not outputs or first.shape != outputs[0].shape or not is_inexact(outputs[0]):
        return math.inf
    if bool((first == first.flatten()[:1]).all()):  # many functions leave a 0 or a 1 as it is
        return math.inf
    return float((first - outputs[0]).norm()) / (float(first.norm()) or math.nan)


class Meter:
    """Makes a step's replays: one with a backward, and then any number with moved parameters."""

    def __init__(self, replay: StepReplay, group: Peers) -> None:
        self.replay, self._group = replay, group
        self.flows: dict[Call, Flow] = {}
        self._unmoved: tuple[Sum, dict[Call, _Sums]] | None = None

    def differentiate(self, watched: Collection[Call] = ()) -> tuple[list[Tensor], dict[Trained, Tensor]]:
        """Returns the losses and the gradients that autograd gives, and keeps the watched calls' flows."""
        flows: dict[Call, Flow] = {}

        def watch(call: Call, inputs: Inputs, run: Run) -> Outputs:
            if call not in watched or not all(map(graph.is_plain, inputs.values())):
                return run()
            flows[call] = Flow()
            return flows[call].record(inputs, run)

        losses, gradients = self.replay.differentiate(watch)
        for flow in flows.values():
            for value, leaf in flow.leaves.items():
                if leaf.grad is not None:
                    flow.gradients[value], leaf.grad = stored(distributed.whole(leaf.grad)), None
                    if owner := self.replay.record.owners.get(value):
                        add_gradient(gradients, owner, flow.gradients[value])
            flow.leaves = {}
        self.flows, self._unmoved = {call: flow for call, flow in flows.items() if flow.cotangents}, None
        return losses, gradients

    def runs_modules(self, call: Call) -> bool:
        """Whether it gives gradients to parameters that it reads through a module."""
        return any(value in self.flows[call].gradients for value in call.hidden)

    def read(self, direction: StepDirection, step: float) -> Reading:
        if step in direction.readings:
            return direction.readings[step]
        if not self._unmoved:
            for call, flow in self.flows.items():  # a GPU has more room, now that the backward is over
                flow.cotangents = {
                    at: stored(u, call.outputs[at].device) for at, u in flow.cotangents.items()
                }
                flow.gradients = {value: stored(g, value.device) for value, g in flow.gradients.items()}
            self._unmoved = self._at({}, 0.0)
        points = [self._at(direction.moves, offset * step) if offset else self._unmoved for offset in OFFSETS]
        ranks = self._group.each([losses for losses, _ in points])
        losses = slope_of([Sum.total(samples) for samples in zip(*ranks, strict=True)], step)
        calls = {call: _balance([sums[call] for _, sums in points], step) for call in self.flows}
        return direction.readings.setdefault(step, Reading(losses, calls))

    def _at(self, moves: Mapping[Trained, ParameterMove], amount: float) -> tuple[Sum, dict[Call, _Sums]]:
        """Returns the weighted sum of the losses, and each watched call's, with the parameters moved."""
        sums: dict[Call, _Sums] = {}

        def watch(call: Call, inputs: Inputs, run: Run) -> Outputs:
            if call not in self.flows:
                return run()
            outputs, sums[call] = self.flows[call].weigh(inputs, run)
            return outputs

        def shift(trained: Trained, value: Tensor) -> Tensor:
            return moves[trained].applied(value, amount) if trained in moves else value

        with self.replay.running(watch, shift) as losses, not_intercepting():
            pairs = zip(self.replay.record.losses, losses, strict=True)
            weighted = [Sum.of(distributed.whole(loss.cotangent), distributed.whole(y)) for loss, y in pairs]
        return Sum.total(weighted), sums


def _balance(points: list[_Sums], step: float) -> Balance:
    inputs = [[Sum.total([each]) for each in point.inputs] for point in points]
    gaps = [Sum.total([*point.outputs, -Sum.total(xs)]) for point, xs in zip(points, inputs, strict=True)]
    return Balance(slope_of(gaps, step), [slope_of(samples, step) for samples in zip(*inputs, strict=True)])
