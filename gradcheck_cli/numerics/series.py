"""Plain calls at many points. Converting tensors takes longer than a small op, so it is done once for all.

Each call still gets new tensors of its own. A point that the op rejects gives a row of NaN.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcheck_cli.numerics.loop import Collector
from gradcheck_cli.numerics.surface import Surface
from gradcheck_cli.ops.tensors import copy_of

_NUMBERS_AT_ONCE = 2**18


def points_at_once(surface: Surface) -> int:
    """As many as fit the cache, and so only one of a large op's."""
    return max(1, _NUMBERS_AT_ONCE // max(1, len(surface.x) + len(surface.y)))


def _tensors_at_each(surface: Surface, points: Tensor) -> Iterator[list[Tensor]]:
    checked = surface.subject.checked
    if len(surface.packed) < len(checked):
        yield from map(surface.tensors_at, points)
        return
    rows = {
        index: points[:, block.span]
        .to(surface.tensors[index].device, block.dtype)
        .view(len(points), *block.shape)
        .unbind()
        for index, block in zip(checked, surface.inputs, strict=True)
    }
    for row in range(len(points)):
        yield [
            rows[index][row].clone(memory_format=torch.contiguous_format).requires_grad_()
            if index in rows
            else copy_of(tensor)
            for index, tensor in enumerate(surface.tensors)
        ]


def values_at(surface: Surface, points: Tensor) -> Tensor:
    """The outputs at each row of `points`."""
    if len(points) == 1:
        return surface.values(points[0])[None]
    values = Collector(surface, len(points), surface.outputs, torch.float64)
    for row, tensors in enumerate(_tensors_at_each(surface, points)):
        try:
            values.store(row, surface.call(tensors))
        except Exception as error:
            surface.subject.carry_on_after(error)
            values.result[row] = torch.nan
    return values.result


def values_and_gradients_at(surface: Surface, points: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs at each row of `points`, and the backward's result there for the cotangent u."""
    if len(points) == 1:
        value, gradient = surface.values_and_gradient(points[0], u)
        return value[None], gradient[None]
    values = Collector(surface, len(points), surface.outputs, torch.float64)
    gradients = Collector(surface, len(points), surface.inputs, torch.float64)
    subject, cotangents = surface.subject, surface.cotangents(u)
    for row, tensors in enumerate(_tensors_at_each(surface, points)):
        try:
            outputs = surface.call(tensors)
            values.store(row, outputs)
            inputs = [tensors[index] for index in subject.checked]
            own = [cotangent.clone() for cotangent in cotangents]
            with torch.autograd.set_multithreading_enabled(False):
                gradients.store(row, subject.backward(outputs, inputs, own))
        except Exception as error:
            subject.carry_on_after(error)
            values.result[row] = gradients.result[row] = torch.nan
    return values.result, gradients.result
