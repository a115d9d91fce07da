"""Plain calls at many points. Converting tensors takes longer than a small op, so it is done once for all.

Each call still gets new tensors of its own. A point that the op rejects gives a row of NaN.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcheck_cli.numerics.loop import Collector
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import copy_of

_NUMBERS_AT_ONCE = 2**18


def points_at_once(vector_op: VectorOp) -> int:
    """Returns how many points to evaluate together: as many as fit the cache, and one of a large op."""
    return max(1, _NUMBERS_AT_ONCE // max(1, len(vector_op.x) + len(vector_op.y)))


def _tensors_at_each(vector_op: VectorOp, points: Tensor) -> Iterator[list[Tensor]]:
    checked = vector_op.op.checked
    if len(vector_op.packed) < len(checked):
        yield from map(vector_op.tensors_at, points)
        return
    rows = {
        index: points[:, block.span]
        .to(vector_op.tensors[index].device, block.dtype)
        .view(len(points), *block.shape)
        .unbind()
        for index, block in zip(checked, vector_op.inputs, strict=True)
    }
    for row in range(len(points)):
        yield [
            rows[index][row].clone(memory_format=torch.contiguous_format).requires_grad_()
            if index in rows
            else copy_of(tensor)
            for index, tensor in enumerate(vector_op.tensors)
        ]


def values_at(vector_op: VectorOp, points: Tensor) -> Tensor:
    """The outputs at each row of `points`."""
    if len(points) == 1:
        return vector_op.values(points[0])[None]
    values = Collector(vector_op, len(points), vector_op.outputs, torch.float64)
    for row, tensors in enumerate(_tensors_at_each(vector_op, points)):
        try:
            values.store(row, vector_op.call(tensors))
        except Exception as error:
            vector_op.op.carry_on_after(error)
            values.result[row] = torch.nan
    return values.result


def values_and_gradients_at(vector_op: VectorOp, points: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs at each row of `points`, and the backward's result there for the cotangent u."""
    if len(points) == 1:
        value, gradient = vector_op.values_and_gradient(points[0], u)
        return value[None], gradient[None]
    values = Collector(vector_op, len(points), vector_op.outputs, torch.float64)
    gradients = Collector(vector_op, len(points), vector_op.inputs, torch.float64)
    op, cotangents = vector_op.op, vector_op.cotangents(u)
    for row, tensors in enumerate(_tensors_at_each(vector_op, points)):
        try:
            outputs = vector_op.call(tensors)
            values.store(row, outputs)
            inputs = [tensors[index] for index in op.checked]
            own = [cotangent.clone() for cotangent in cotangents]
            with torch.autograd.set_multithreading_enabled(False):
                gradients.store(row, op.backward(outputs, inputs, own))
        except Exception as error:
            op.carry_on_after(error)
            values.result[row] = gradients.result[row] = torch.nan
    return values.result, gradients.result
