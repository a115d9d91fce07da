"""Many evaluations in one call, for ops that torch.vmap takes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.ops.tensors import as_real, copies_of, is_inexact
from gradcheck_cli.torch_internals.graph import surround_functions

# Numbers in one batch of inputs or outputs: within the cache on a CPU, and enough to fill a GPU.
_BATCH_NUMBERS = {"cpu": 2**20, "cuda": 2**23}


def _store(result: Tensor, rows: Tensor, blocks: Sequence[Block], batches: Sequence[Tensor]) -> None:
    """`rows` ascend. Most often they are neighbours, and a slice is quicker to fill."""
    first, last = int(rows[0]), int(rows[-1])
    where = slice(first, last + 1) if last - first < len(rows) else rows
    for block, batch in zip(blocks, batches, strict=True):
        result[where, block.span] = as_real(batch.detach()).reshape(len(rows), block.size).to(result)


def _forward_alone(apply: Any, function: type[Function], args: Any, kwargs: Any) -> Any:
    """Runs a custom Function's forward as plain code. Vmap refuses most, and only values are needed here."""
    ctx: Any = FunctionCtx()
    ctx.needs_input_grad = tuple(isinstance(arg, Tensor) and is_inexact(arg) for arg in args)
    takes_ctx = function.setup_context is Function.setup_context
    with torch.no_grad():
        return function.forward(ctx, *args, **kwargs) if takes_ctx else function.forward(*args, **kwargs)


class Vectorized:
    def __init__(self, vector_op: VectorOp) -> None:
        self.vector_op = vector_op
        width = len(vector_op.x) + len(vector_op.y)
        self._batch = max(2, _BATCH_NUMBERS.get(vector_op.device.type, _BATCH_NUMBERS["cpu"]) // width)

    def _batches(self, block: Block, coordinates: Tensor) -> tuple[Tensor, ...]:
        """Which of the coordinates are the block's."""
        mine = ((coordinates >= block.start) & (coordinates < block.stop)).nonzero()[:, 0]
        return mine.cpu().split(self._batch) if len(mine) else ()

    def shifted(self, coordinates: Tensor, values: Tensor) -> Tensor:
        vector_op = self.vector_op
        result = torch.empty(
            len(coordinates), len(vector_op.y), dtype=vector_op.dtype, device=vector_op.device
        )
        tensors = [tensor.detach() for tensor in copies_of(vector_op.tensors)]
        for index, block in zip(vector_op.op.checked, vector_op.inputs, strict=True):

            def call(batch: Tensor, index: int = index) -> list[Tensor]:
                with ExitStack() as stack:
                    if not vector_op.op.first:  # at the second order, the outputs come from the backward
                        stack.callback(surround_functions(_forward_alone))
                    results = vector_op.op.flat.call(*tensors[:index], batch, *tensors[index + 1 :])
                return [results[kept] for kept in vector_op.kept]

            for rows in self._batches(block, coordinates):
                batch = (
                    tensors[index]
                    .expand(len(rows), *block.shape)
                    .clone(memory_format=torch.contiguous_format)
                )
                cells = as_real(batch).view(len(rows), -1)
                cells.scatter_(
                    1, (coordinates[rows] - block.start)[:, None], values[rows, None].to(cells.dtype)
                )
                vector_op.op.pulse.enter("probe")
                # Every row gets the same random numbers, as plain calls with pinned generators do.
                _store(result, rows, vector_op.outputs, torch.vmap(call, randomness="same")(batch))
        return result

    def rows(self, outputs: Tensor) -> Tensor:
        vector_op = self.vector_op
        result = torch.zeros(len(outputs), len(vector_op.x), dtype=vector_op.dtype, device=vector_op.device)
        tensors = copies_of(vector_op.tensors)
        inputs = [tensors[index] for index in vector_op.op.checked]
        for output, block in zip(vector_op.call(tensors), vector_op.outputs, strict=True):

            def pull(cotangent: Tensor, output: Tensor = output) -> list[Tensor]:
                gradients = torch.autograd.grad(
                    output, inputs, cotangent, retain_graph=True, allow_unused=True
                )
                return [
                    torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)
                ]

            for rows in self._batches(block, outputs) if output.requires_grad else ():
                batch = output.new_zeros((len(rows), *block.shape))
                as_real(batch).view(len(rows), -1).scatter_(1, (outputs[rows] - block.start)[:, None], 1)
                vector_op.op.pulse.enter("probe")
                _store(result, rows, vector_op.inputs, torch.vmap(pull)(batch))
        return result
