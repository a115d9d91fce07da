"""Many evaluations of the op, one plain call each, with no wait for the device in between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.ops.tensors import as_real, copies_of

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Evaluator(Protocol):
    """A way to make the many calls that a Jacobian takes: a loop, vmap or a CUDA graph."""

    def shifted(self, coordinates: Tensor, values: Tensor) -> Tensor:
        """Row k holds the outputs with `coordinates[k]` set to `values[k]`, in the op's common dtype."""

    def rows(self, outputs: Tensor) -> Tensor:
        """Row k holds the gradient of output `outputs[k]`, in the op's common dtype."""


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()])


def _cells(tensor: Tensor) -> Any:
    """The bits of a contiguous tensor's elements, as whatever is quickest to index: numpy on the CPU."""
    return _bits(tensor).numpy() if tensor.device.type == "cpu" else _bits(tensor)


def _storage_and_offsets(tensor: Tensor, elements: list[int]) -> tuple[Tensor, list[int]]:
    """The tensor's whole storage, and where in it the given real elements lie."""
    real = torch.atleast_1d(as_real(tensor.detach()))
    storage = real.as_strided((real.untyped_storage().nbytes() // real.element_size(),), (1,), 0)
    offsets = np.dot(real.stride(), np.unravel_index(elements, real.shape)) + real.storage_offset()
    return storage, offsets.tolist()


def _within(block: Block, coordinates: list[int]) -> tuple[list[int], list[int]]:
    """Which of the coordinates are the block's, and which of its real elements those are."""
    rows = [row for row, coordinate in enumerate(coordinates) if block.start <= coordinate < block.stop]
    return rows, [coordinates[row] - block.start for row in rows]


class _Collector:
    """A row for each call. Results are copied at once, since an op may use their memory again."""

    def __init__(self, vector_op: VectorOp, count: int, blocks: Sequence[Block]) -> None:
        self.result = torch.zeros(
            count, sum(b.size for b in blocks), dtype=vector_op.dtype, device=vector_op.device
        )
        self._targets = [
            self.result[:, b.span].view(count, *b.shape, *([2] if b.dtype.is_complex else [])).unbind()
            for b in blocks
        ]

    def store(self, row: int, tensors: Sequence[Tensor | None]) -> None:
        for target, tensor in zip(self._targets, tensors, strict=True):
            if tensor is None:
                continue
            if tensor.layout != torch.strided:
                tensor = tensor.to_dense()
            if tensor.is_complex():
                tensor = as_real(tensor)
            if tensor.shape != target[row].shape:
                raise ValueError("the shape of the output changed when an input was nudged")
            target[row].copy_(tensor.detach())


class Loop:
    """Changes one number of the same tensors for each call, as stock gradcheck does."""

    def __init__(self, vector_op: VectorOp) -> None:
        self.vector_op = vector_op
        self.rejected = False  # whether the op has raised on a shifted input

    def shifted(self, coordinates: Tensor, values: Tensor) -> Tensor:
        vector_op, op = self.vector_op, self.vector_op.op
        collector = _Collector(vector_op, len(coordinates), vector_op.outputs)
        tensors = copies_of(vector_op.tensors)
        # Fetched once, since each copy to or from a device waits for it.
        on_host = coordinates.tolist()
        numbers = torch.stack([values.double(), vector_op.x[coordinates]]).cpu()
        for index, block in zip(op.checked, vector_op.inputs, strict=True):
            rows, elements = _within(block, on_host)
            if not rows:
                continue
            storage, offsets = _storage_and_offsets(tensors[index], elements)
            cells, (new, old) = _cells(storage), _bits(numbers[:, rows].to(storage.dtype)).tolist()
            for k, (row, offset) in enumerate(zip(rows, offsets, strict=True)):
                cells[offset] = new[k]
                try:
                    results = op.forward(tensors)
                    collector.store(row, [results[kept] for kept in vector_op.kept])
                except Exception as error:
                    op.carry_on_after(error)
                    self.rejected = True
                    collector.result[row] = torch.nan
                if offsets[k + 1 : k + 2] != [offset]:
                    cells[offset] = old[k]
        return collector.result

    def rows(self, outputs: Tensor) -> Tensor:
        # Handing each backward to the device's own thread takes longer than a small kernel does.
        with torch.autograd.set_multithreading_enabled(False):
            return self._rows(outputs)

    def _rows(self, outputs: Tensor) -> Tensor:
        vector_op, pulse = self.vector_op, self.vector_op.op.pulse
        collector = _Collector(vector_op, len(outputs), vector_op.inputs)
        tensors = copies_of(vector_op.tensors)
        inputs = [tensors[index] for index in vector_op.op.checked]
        on_host = outputs.tolist()
        for output, block in zip(vector_op.call(tensors), vector_op.outputs, strict=True):
            if not output.requires_grad:
                continue
            cotangent = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
            cells = _cells(as_real(cotangent).view(-1))
            one = int(_bits(torch.ones(1, dtype=block.real_dtype, device="cpu")))
            for row, offset in zip(*_within(block, on_host), strict=True):
                cells[offset] = one
                pulse.enter("backward")
                gradients = torch.autograd.grad(
                    output, inputs, cotangent, retain_graph=True, allow_unused=True
                )
                pulse.enter("probe")
                collector.store(row, gradients)
                cells[offset] = 0
        return collector.result
