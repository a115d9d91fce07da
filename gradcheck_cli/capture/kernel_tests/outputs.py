"""Finds a side's real outputs behind the loss that the test made of them, such as `(out * weights).sum()`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import Layout, distance, layouts_between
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
class Stage:
    """A tensor on the way from an output to the loss."""

    value: Value
    parts: list[Stage] = field(default_factory=list)  # that it was computed from
    numbers: Tensor = field(init=False)
    cotangent: Tensor | None = None  # as far as it comes through the loss

    @property
    def is_cast(self) -> bool:
        return bool(self.parts and self.value.producer and _CASTS.fullmatch(self.value.producer.name))

    def with_all_parts(self) -> Iterator[Stage]:
        yield self
        for part in self.parts:
            yield from part.with_all_parts()


def _stage(value: Value, depth: int) -> Stage:
    call = value.producer
    if not depth or not call or call.kind is not Kind.PLAIN or value.owner.writes:
        return Stage(value)
    parts = differentiable_inputs(call)
    are_scalars = all(part.shape is not None and part.shape.numel() == 1 for part in parts)
    is_step = _CASTS.fullmatch(call.name) or (
        _LOSSES.fullmatch(call.name) and (len(parts) == 1 or are_scalars)
    )
    if (
        not is_step
        or any(not part.producer and not part.writes for part in parts)
        or any(map(_masks, call.inputs))
    ):
        return Stage(value)
    return Stage(value, [_stage(part, depth - 1) for part in parts])


def _masks(value: Value) -> bool:
    if value.requires_grad or value.saved is None:
        return not value.requires_grad and not value.dtype.is_floating_point
    return float((value.saved == 0).float().mean()) > _MASKED_SHARE


def stages_of(side: Side) -> list[Stage]:
    """Returns a tree for each root, with the numbers and the cotangents that the test had."""
    roots = [_stage(root, _MOST_STEPS) for root in side.roots]
    stages = [stage for root in roots for stage in root.with_all_parts()]
    for stage, numbers in zip(stages, side.numbers_of([stage.value for stage in stages]), strict=True):
        stage.numbers = numbers
    if side.backward:
        for root, cotangent in zip(roots, side.backward.cotangents, strict=True):
            root.cotangent = cotangent
    for stage in stages:
        if stage.parts and stage.cotangent is not None and stage.value.producer:
            step = Replay(
                [part.value for part in stage.parts], [stage.value], stage.value.producer.position + 1
            )
            leaves = [part.numbers.detach().requires_grad_() for part in stage.parts]
            pulled = torch.autograd.grad(step(*leaves), leaves, stage.cotangent, allow_unused=True)
            for part, cotangent in zip(stage.parts, pulled, strict=True):
                part.cotangent = cotangent
    return roots


def is_read_by_test(stage: Stage, side: Side) -> bool:
    """Whether the test did more with it than make the loss, as when it compares it."""
    own = sum(call.inputs.count(stage.value) for call in side.whole.calls)
    return stage.value.reads > own


def deepest_outputs(roots: Sequence[Stage]) -> list[Stage]:
    """For a side with no partner: the first tensors behind the loss that are no scalars, before any cast."""

    def descend(stage: Stage) -> list[Stage]:
        goes_on = stage.parts and (stage.numbers.numel() == 1 or stage.is_cast)
        return [each for part in stage.parts for each in descend(part)] if goes_on else [stage]

    return [each for root in roots for each in descend(root)]


@dataclass(frozen=True)
class Match:
    kernel: Stage
    plain: Stage
    layout: Layout  # from the plain output to the kernel's

    @functools.cached_property
    def distance(self) -> float:
        return distance(self.kernel.numbers, self.layout(self.plain.numbers))

    @property
    def has_one_cotangent(self) -> bool:
        own, theirs = self.kernel.cotangent, self.plain.cotangent
        if own is None or theirs is None:
            return own is theirs
        # A loss that is not linear passes the outputs' own difference on to their cotangents.
        return distance(own, self.layout(theirs)) <= min(
            BEYOND_ROUNDING, 2 * self.distance + _rounding(own, theirs)
        )


def _rounding(*tensors: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps for tensor in tensors)


def matching_outputs(kernel: Side, own: list[Stage], plain: Side, theirs: list[Stage]) -> list[Match] | None:
    """Returns the outputs to compare, as far behind the loss as both sides give them the same cotangent.

    Then their gradients are the very ones that the test compares.
    """
    candidates = [stage for root in theirs for stage in root.with_all_parts()]

    def best(stage: Stage) -> list[Match] | None:
        fitting = [
            Match(stage, other, layout)
            for other in candidates
            for layout in layouts_between(other.numbers, stage.numbers)
        ]
        read = [m for m in fitting if is_read_by_test(stage, kernel) and is_read_by_test(m.plain, plain)]
        close = sorted((m for m in fitting if m.distance < BEYOND_ROUNDING), key=lambda m: m not in read)
        ordered = close or sorted(read, key=lambda match: match.distance)
        return next(([match] for match in ordered if match.has_one_cotangent), None)

    def behind(stage: Stage) -> list[Match] | None:
        found = [matched(part) for part in stage.parts]
        return [match for each in found for match in each or ()] if found and all(found) else None

    def matched(stage: Stage) -> list[Match] | None:
        is_output = stage.numbers.numel() > 1 and is_read_by_test(stage, kernel) and not stage.is_cast
        return best(stage) if is_output else behind(stage) or best(stage)

    found = [matched(root) for root in own]
    if all(found) and (kernel.backward is None) == (plain.backward is None):
        return [match for each in found for match in each or ()]
    if len(own) != len(theirs):
        return None
    ways = [
        [Match(a, b, way) for way in layouts_between(b.numbers, a.numbers)]
        for a, b in zip(own, theirs, strict=True)
    ]
    return [min(each, key=lambda match: match.distance) for each in ways] if all(ways) else None
