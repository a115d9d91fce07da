"""Finds a side's real outputs behind the loss that the test made of them, such as `(out * weights).sum()`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import LayoutChange, distance, layouts_between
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

    @property
    def is_cast(self) -> bool:
        return bool(self.parts and self.value.producer and _CASTS.fullmatch(self.value.producer.name))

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
    is_of_loss = _CASTS.fullmatch(call.name) or (
        _LOSSES.fullmatch(call.name) and (len(parts) == 1 or are_scalars)
    )
    if (
        not is_of_loss
        or any(not part.producer and not part.writes for part in parts)
        or any(map(_masks, call.inputs))
    ):
        return LossStep(value)
    return LossStep(value, [_step(part, depth - 1) for part in parts])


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
    if side.backward:
        for root, cotangent in zip(roots, side.backward.cotangents, strict=True):
            root.cotangent = cotangent
    for step in steps:
        if step.parts and step.cotangent is not None and step.value.producer:
            replay = Replay(
                [part.value for part in step.parts], [step.value], step.value.producer.position + 1
            )
            leaves = [part.numbers.detach().requires_grad_() for part in step.parts]
            pulled = torch.autograd.grad(replay(*leaves), leaves, step.cotangent, allow_unused=True)
            for part, cotangent in zip(step.parts, pulled, strict=True):
                part.cotangent = cotangent
    return roots


def is_read_by_test(step: LossStep, side: Side) -> bool:
    """Whether the test did more with it than make the loss, as when it compares it."""
    own = sum(call.inputs.count(step.value) for call in side.whole.calls)
    return step.value.reads > own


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
        return distance(own, self.layout(theirs)) <= min(
            BEYOND_ROUNDING, 2 * self.distance + _rounding(own, theirs)
        )


def _rounding(*tensors: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps for tensor in tensors)


def matching_outputs(
    kernel: Side, own: list[LossStep], plain: Side, theirs: list[LossStep]
) -> list[OutputPair] | None:
    """Returns the outputs to compare, as far behind the loss as both sides give them the same cotangent.

    Then their gradients are the very ones that the test compares.
    """
    candidates = [step for root in theirs for step in root.with_all_parts()]

    def best(step: LossStep) -> list[OutputPair] | None:
        fitting = [
            OutputPair(step, other, layout)
            for other in candidates
            for layout in layouts_between(other.numbers, step.numbers)
        ]
        read = [m for m in fitting if is_read_by_test(step, kernel) and is_read_by_test(m.plain, plain)]
        close = sorted((m for m in fitting if m.distance < BEYOND_ROUNDING), key=lambda m: m not in read)
        ordered = close or sorted(read, key=lambda match: match.distance)
        return next(([match] for match in ordered if match.has_one_cotangent), None)

    def behind(step: LossStep) -> list[OutputPair] | None:
        found = [matched(part) for part in step.parts]
        return [match for each in found for match in each or ()] if found and all(found) else None

    def matched(step: LossStep) -> list[OutputPair] | None:
        is_output = step.numbers.numel() > 1 and is_read_by_test(step, kernel) and not step.is_cast
        return best(step) if is_output else behind(step) or best(step)

    found = [matched(root) for root in own]
    if all(found) and (kernel.backward is None) == (plain.backward is None):
        return [match for each in found for match in each or ()]
    if len(own) != len(theirs):
        return None
    ways = [
        [OutputPair(a, b, way) for way in layouts_between(b.numbers, a.numbers)]
        for a, b in zip(own, theirs, strict=True)
    ]
    return [min(each, key=lambda match: match.distance) for each in ways] if all(ways) else None
