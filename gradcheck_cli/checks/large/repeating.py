"""Calls an op on its inputs repeated along an axis. Each period must then give the first one's results.

That needs no reference and no float64, so the memory goes to the op's own tensors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.checks.large.data import CONTROL, COPIES
from gradcheck_cli.numerics.closeness import NUMBERS_AT_ONCE, difference_between
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of, largest, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.ops.variations import empty_in_layout_of

_LEAST_FACTOR = 0.1  # a variant's numbers shrink by up to this, and so keep their signs, zeros and bounds
_LONG = 2048  # an axis this long is cut to an eighth first, so that the control stays far from every limit


class Result(NamedTuple):
    values: Tensor
    axis: int | None  # None if it does not grow with the inputs
    output: int | None = None  # its position, if it is an output
    input: int | None = None  # if it is a gradient


def shortened(length: int) -> int:
    """Returns how much of an axis is repeated. The smallest call is still longer than the input."""
    return length // math.gcd(length, 8) if length >= _LONG else length


def by_period(tensor: Tensor, axis: int, periods: int) -> Tensor:
    """Returns a view whose first axis counts the periods."""
    return torch.unflatten(tensor, axis, (periods, -1)).movedim(axis, 0)


def repeated(tensor: Tensor, axis: int, periods: int, seed: int) -> Tensor:
    """Returns the tensor and its variants, over and over. A variant is rolled, and scaled if trained."""
    generator = torch.Generator(tensor.device).manual_seed(seed % 2**63)
    source = tensor.detach().narrow(axis, 0, shortened(tensor.shape[axis]))

    def variant() -> Tensor:
        factors = torch.empty(source.shape, device=source.device).uniform_(_LEAST_FACTOR, generator=generator)
        return (source * factors).to(source.dtype) if tensor.requires_grad else source

    period = torch.cat([source, *(variant().roll(shift, axis) for shift in range(1, COPIES))], axis)
    shape = [periods * size if at == axis else size for at, size in enumerate(period.shape)]
    whole = empty_in_layout_of(tensor, shape)
    by_period(whole, axis, periods).copy_(period)
    return whole


class RepeatedInput(torch.autograd.Function):
    """Hands over the gradient as it arrives. Its result is no leaf, so that an op may write into it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, make: Callable[[], Tensor], arrived: list[Tensor]) -> Tensor:
        ctx.arrived = arrived
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        ctx.arrived.extend([] if gradient is None else [gradient.to_dense()])
        return None, None, None


class Repeater:
    def __init__(
        self,
        call: Callable[..., Sequence[Tensor]],
        tensors: Sequence[Tensor],
        axes: Sequence[int | None],
        seed: int,
        enter: Callable[[Any], None] = lambda stage: None,
    ) -> None:
        """`axes` has None for each tensor that is not repeated. `enter` is told each stage as it begins."""
        self.call, self.tensors, self.axes, self.seed, self.enter = call, tensors, axes, seed, enter
        enter("forward")
        self.usual_shapes = [output.shape for output in call(*writable_copies(copies_of(tensors)))]
        enter("probe")

    def results(self, periods: int, *, variants: int = 0, scale: float = 1.0) -> Iterator[Result]:
        """Yields the outputs, before the backward can overwrite them, and then the gradients.

        Only the first and the last period get a cotangent, times `scale`. So a sum over the samples is the
        same at every size, and the last ones do not drown in it.
        """
        leaves = copies_of(self.tensors)
        arrived: list[list[Tensor]] = [[] for _ in leaves]
        given = [self._input(at, leaf, periods, variants, arrived[at]) for at, leaf in enumerate(leaves)]
        self.enter("forward")
        outputs = {at: output for at, output in enumerate(self.call(*given)) if output.requires_grad}
        self.enter("probe")
        del given
        cotangents = []
        for at, output in outputs.items():
            axis = self._growing_axis(output.shape, self.usual_shapes[at], periods)
            yield Result(output.detach(), axis, output=at)
            cotangents.append(self._cotangent(output.detach(), axis, periods, at, scale))
        trained = [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
        self.enter("backward")
        gradients = pull_back(list(outputs.values()), [leaves[at] for at in trained], cotangents)
        self.enter("probe")
        for at, gradient in zip(trained, gradients, strict=True):
            for values in [gradient] if self.axes[at] is None else arrived[at]:
                yield Result(values.detach(), self.axes[at], input=at)

    def sums(self, periods: int = CONTROL, scale: float = 1.0) -> dict[int, Tensor]:
        """Returns the gradients of the inputs that are not repeated."""
        fixed = (result for result in self.results(periods, scale=scale) if result.axis is None)
        return {result.input: result.values / scale for result in fixed if result.input is not None}

    def differences(self, periods: int, sums: Mapping[int, Tensor]) -> Iterator[tuple[float, Result]]:
        """Yields each result with how far it is from what it should equal, relative to its largest entry."""
        for result in self.results(periods):
            if result.axis is not None:
                each = by_period(result.values, result.axis, periods)
                groups = (
                    [(each[0], each)]
                    if result.input is None
                    else [(each[0], each[-1:]), (each[1], each[1:-1])]
                )
                yield max(worst_gap(*group) for group in groups) / (largest(each[0]) or 1.0), result
            elif result.input is not None and result.input in sums:
                yield difference_between(result.values, sums[result.input]).relative, result

    def _input(self, at: int, leaf: Tensor, periods: int, variants: int, arrived: list[Tensor]) -> Tensor:
        if (axis := self.axes[at]) is None:
            return writable_copies([leaf])[0]
        seed = (self.seed + variants) * 1009 + at
        whole: Tensor = RepeatedInput.apply(leaf, lambda: repeated(leaf, axis, periods, seed), arrived)
        return whole

    def _cotangent(self, output: Tensor, axis: int | None, periods: int, at: int, scale: float) -> Tensor:
        if axis is None:
            return signed_like([output], self.seed + at)[0] * scale
        cotangent = torch.zeros_like(output)
        each = by_period(cotangent, axis, periods)
        each[0] = each[-1] = signed_like([each[0]], self.seed + at)[0] * scale
        return cotangent

    def _growing_axis(self, shape: Sequence[int], usual: Sequence[int], periods: int) -> int | None:
        lengths = (t.shape[axis] for t, axis in zip(self.tensors, self.axes, strict=True) if axis is not None)
        length = next(lengths, 1)
        grown = [at for at, (new, old) in enumerate(zip(shape, usual, strict=True)) if new != old]
        if len(grown) > 1 or any(
            shape[at] * length != usual[at] * shortened(length) * COPIES * periods for at in grown
        ):
            raise ValueError(f"an output of shape {list(usual)} has become {list(shape)}")
        return grown[0] if grown else None


def worst_gap(expected: Tensor, periods: Tensor) -> float:
    """Returns the largest difference between any of the periods and the expected one."""
    parts = periods.split(max(1, NUMBERS_AT_ONCE // max(1, expected.numel())))
    unequal = torch.stack([(part != expected).any() for part in parts]).tolist()  # one wait for the GPU
    differing = itertools.compress(parts, unequal)
    return max((difference_between(part, expected.expand_as(part)).size for part in differing), default=0.0)
