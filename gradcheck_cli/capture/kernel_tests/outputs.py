"""Finds a side's real outputs behind the loss that the test made of them, such as `(out * weights).sum()`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import LayoutChange, closest_layout, distance, layouts_between
from gradcheck_cli.capture.kernel_tests.sides import Side, differentiable_inputs
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING
from gradcheck_cli.tape.entries import Kind, Value
from gradcheck_cli.tape.replay import Replay

_CASTS = re.compile(r"to|float|double|half|bfloat16|type|type_as|cpu|contiguous|clone")
_LOSSES = re.compile(
    r"(__r?)?(sum|mean|add|sub|mul|div|truediv|neg|pow|square|abs|norm|linalg_vector_norm|dot|mse_loss|l1_loss"
    r"|flatten|view|reshape)(__)?"
)
_MOST_STEPS = 12  # of a loss; more than these are the plain version's own
_MASKED_SHARE = 0.01  # a factor with more zeros hides entries, which then need not agree


@dataclass(eq=False)
class LossStep:
    """A tensor on the way from an output to the loss."""

    value: Value
    parts: list[LossStep] = field(default_factory=list)  # that it was computed from
    numbers: Tensor = field(init=False)
    cotangent: Tensor | None = None  # as far as it comes through the loss
    is_read_by_test: bool = False  # for more than the loss, as when the test compares it

    @property
    def is_cast(self) -> bool:
        return bool(self.parts and self.value.producer and _CASTS.fullmatch(self.value.producer.name))

    @property
    def is_compared(self) -> bool:
        """Whether the test itself takes it for an output."""
        return self.is_read_by_test and self.numbers.numel() > 1 and not self.is_cast

    def with_all_parts(self) -> Iterator[LossStep]:
        yield self
        for part in self.parts:
            yield from part.with_all_parts()


def _step(value: Value, depth: int) -> LossStep:
    """Returns the value with the steps of the loss behind it, as far as `depth` of them."""
    call = value.producer
    if not depth or not call or call.kind is not Kind.PLAIN or value.owner.writes:
        return LossStep(value)
    parts = differentiable_inputs(call)
    are_scalars = all(part.shape is not None and part.shape.numel() == 1 for part in parts)
    is_of_loss = _LOSSES.fullmatch(call.name) and (len(parts) == 1 or are_scalars)
    are_computed = all(part.producer or part.writes for part in parts)
    goes_on = (
        (is_of_loss or _CASTS.fullmatch(call.name)) and are_computed and not any(map(_masks, call.inputs))
    )
    return LossStep(value, [_step(part, depth - 1) for part in parts if goes_on])


def _masks(value: Value) -> bool:
    """Whether this constant factor hides entries, as an integer mask or one with many zeros does."""
    if value.requires_grad or value.saved is None:
        return not value.requires_grad and not value.dtype.is_floating_point
    return float((value.saved == 0).float().mean()) > _MASKED_SHARE


def steps_of(side: Side) -> list[LossStep]:
    """Returns a tree for each root, with the numbers and the cotangents that the test had."""
    roots = [_step(root, _MOST_STEPS) for root in side.roots]
    steps = [step for root in roots for step in root.with_all_parts()]
    for step, numbers in zip(steps, side.numbers_of([step.value for step in steps]), strict=True):
        step.numbers = numbers
        step.is_read_by_test = step.value.reads > sum(
            call.inputs.count(step.value) for call in side.whole.calls
        )
    if side.backward:
        for root, cotangent in zip(roots, side.backward.cotangents, strict=True):
            root.cotangent = cotangent
    for step in steps:
        if step.parts and step.cotangent is not None and step.value.producer:
            end = step.value.producer.position + 1
            replay = Replay([part.value for part in step.parts], [step.value], end)
            leaves = [part.numbers.detach().requires_grad_() for part in step.parts]
            pulled = torch.autograd.grad(replay(*leaves), leaves, step.cotangent, allow_unused=True)
            for part, cotangent in zip(step.parts, pulled, strict=True):
                part.cotangent = cotangent
    return roots


def deepest_outputs(roots: Sequence[LossStep]) -> list[LossStep]:
    """Returns an unpaired side's outputs: the first tensors behind the loss that are no scalars or casts."""

    def descend(step: LossStep) -> list[LossStep]:
        goes_on = step.parts and (step.numbers.numel() == 1 or step.is_cast)
        return [each for part in step.parts for each in descend(part)] if goes_on else [step]

    return [each for root in roots for each in descend(root)]


@dataclass(frozen=True)
class OutputPair:
    """An output of the kernel, and the plain side's that stands for it."""

    kernel: LossStep
    plain: LossStep
    layout: LayoutChange  # from the plain output to the kernel's

    @functools.cached_property
    def distance(self) -> float:
        return distance(self.kernel.numbers, self.layout(self.plain.numbers))

    @property
    def has_one_cotangent(self) -> bool:
        """Whether the test sent both the same cotangent."""
        own, theirs = self.kernel.cotangent, self.plain.cotangent
        if own is None or theirs is None:
            return own is theirs
        # A loss that is not linear passes the outputs' own difference on to their cotangents.
        explained = 2 * self.distance + max(torch.finfo(each.dtype).eps for each in (own, theirs))
        return distance(own, self.layout(theirs)) <= min(BEYOND_ROUNDING, explained)


def matching_outputs(own: list[LossStep], theirs: list[LossStep]) -> list[OutputPair]:
    """Returns the outputs to compare, as far behind the loss as both sides give them the same cotangent.

    Then their gradients are the very ones that the test compares.
    """
    candidates = [step for root in theirs for step in root.with_all_parts()]

    def best(step: LossStep) -> list[OutputPair]:
        fitting = [
            OutputPair(step, other, layout)
            for other in candidates
            for layout in layouts_between(other.numbers, step.numbers)
        ]
        read = [m for m in fitting if step.is_read_by_test and m.plain.is_read_by_test]
        close = sorted((m for m in fitting if m.distance < BEYOND_ROUNDING), key=lambda m: m not in read)
        ordered = close or sorted(read, key=lambda match: match.distance)
        return [match for match in ordered if match.has_one_cotangent][:1]

    def matched(steps: list[LossStep]) -> list[OutputPair]:
        """Returns a match for each of them or for what lies behind it, or else none at all."""
        found = [best(step) if step.is_compared else matched(step.parts) or best(step) for step in steps]
        return [match for each in found for match in each] if all(found) else []

    if (own[0].cotangent is None) == (theirs[0].cotangent is None) and (found := matched(own)):
        return found
    roots = list(zip(own, theirs, strict=False))
    paired = [OutputPair(a, b, way) for a, b in roots if (way := closest_layout(b.numbers, a.numbers))]
    return paired if len(paired) == len(own) == len(theirs) else []
