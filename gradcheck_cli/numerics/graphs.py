"""Many evaluations replayed from a CUDA graph with parallel branches.

A graph holds addresses and not values, so one capture serves every seed whose tensors have the same shapes.
"""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.ops.tensors import as_real, copy_of

_BRANCHES = 16
_MOST_CALLS_PER_BRANCH = 4
_NUMBERS_PER_CALL = 512  # capturing a call costs as much as replaying it for about this many
LARGEST_BATCH = _BRANCHES * _MOST_CALLS_PER_BRANCH
_ALIGNMENT = 256  # numbers; every tensor then starts as aligned as a fresh allocation does


def layout_of(vector_op: VectorOp) -> Hashable:
    tensors = tuple((t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in vector_op.tensors)
    return tensors, tuple(vector_op.outputs), tuple(vector_op.tracked)


def can_capture(vector_op: VectorOp) -> bool:
    checked = [vector_op.tensors[index] for index in vector_op.op.checked]
    dense = all(tensor.is_cuda and tensor.is_contiguous() for tensor in checked)
    return dense and vector_op.uniform and any(vector_op.tracked)


class _Batch:
    """Copies of some tensors in one buffer, each of which may differ from the base in one number."""

    def __init__(self, blocks: Sequence[Block], vector_op: VectorOp) -> None:
        self._blocks, self._starts = blocks, [0]
        for block in blocks:
            self._starts.append(self._starts[-1] + block.size + -block.size % _ALIGNMENT)
        cells = [torch.arange(b.size) + start for b, start in zip(blocks, self._starts, strict=False)]
        self.cells = torch.cat(cells).to(vector_op.device)  # for each coordinate
        self.base = torch.zeros(self._starts[-1], dtype=vector_op.dtype, device=vector_op.device)
        calls = min(math.ceil(len(self.cells) / _NUMBERS_PER_CALL), _MOST_CALLS_PER_BRANCH)
        self.size = _BRANCHES * max(1, calls)
        # Each copy's cell and the number for it, together so that one transfer sets up a replay.
        self.changes = self.base.new_zeros(2, self.size, 1, dtype=torch.float64)
        self._rows = self.base.new_empty(self.size, len(self.base))

    def change_nothing(self) -> None:
        self.changes[0], self.changes[1] = 0, self.base[0]

    def fill(self) -> None:
        cells, numbers = self.changes
        self._rows.copy_(self.base).scatter_(1, cells.long(), numbers.to(self.base.dtype))

    def tensors(self, row: int) -> list[Tensor]:
        parts = [self._rows[row, s : s + b.size] for b, s in zip(self._blocks, self._starts, strict=False)]
        return [
            (part.view(block.dtype) if block.dtype.is_complex else part).view(block.shape)
            for part, block in zip(parts, self._blocks, strict=True)
        ]


class _Recording:
    def __init__(self, batch: _Batch, branch: Callable[[range], list[Tensor]]) -> None:
        """`branch` evaluates some rows of the batch, and returns the results of each in turn."""
        self._batch = batch
        trunk, *streams = _streams(batch.base.device)
        share = batch.size // _BRANCHES
        # Libraries set up a workspace on each stream's first call, which must not happen in the graph.
        batch.fill()
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                branch(range(1))
        torch.cuda.synchronize()

        self._graph, results = torch.cuda.CUDAGraph(), []
        collecting = gc.isenabled()
        gc.disable()  # freeing an older graph would spoil this capture
        with torch.cuda.stream(trunk):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                batch.fill()
                for first, stream in zip(range(0, batch.size, share), streams, strict=True):
                    stream.wait_stream(trunk)
                    with torch.cuda.stream(stream):
                        rows = branch(range(first, first + share))
                        results += [as_real(result.detach()).reshape(-1) for result in rows]
                for stream in streams:
                    trunk.wait_stream(stream)
                self._results = torch.cat(results).view(batch.size, -1)
            finally:
                if collecting:
                    gc.enable()
                self._graph.capture_end()

    def play(self, coordinates: Tensor, values: Tensor) -> Tensor:
        batch, count = self._batch, len(coordinates)
        order = torch.arange(count + -count % batch.size, device=coordinates.device).clamp_(max=count - 1)
        changes = torch.stack([batch.cells[coordinates].double(), values.double()])[:, order]
        replays = changes.view(2, -1, batch.size, 1).transpose(0, 1).contiguous()
        results = self._results.new_empty(len(replays), *self._results.shape)
        for replay, result in zip(replays, results, strict=True):
            batch.changes.copy_(replay)
            self._graph.replay()
            result.copy_(self._results)
        return results.flatten(0, 1)[:count]


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_BRANCHES + 1)]


class Graphs:
    """The op's forward and backward, each captured when it is first needed."""

    def __init__(self, vector_op: VectorOp) -> None:
        self._captured = vector_op  # kept, since the graph may read tensors that its op holds
        self._tensors = [copy_of(tensor) for tensor in vector_op.tensors]
        self._inputs = _Batch(vector_op.inputs, vector_op)
        self._cotangents = _Batch(vector_op.outputs, vector_op)
        self._loaded: VectorOp | None = None

    def load(self, vector_op: VectorOp) -> None:
        if vector_op is not self._loaded:
            self._inputs.base[self._inputs.cells] = vector_op.x.to(vector_op.dtype)
            self._inputs.change_nothing()
            for mine, theirs in zip(self._tensors, vector_op.tensors, strict=True):
                mine.untyped_storage().copy_(theirs.untyped_storage())
            self._loaded = vector_op

    def _forward_rows(self, rows: range) -> list[Tensor]:
        results = []
        for row in rows:
            tensors = list(self._tensors)
            for index, tensor in zip(self._captured.op.checked, self._inputs.tensors(row), strict=True):
                tensors[index] = tensor.detach().requires_grad_()
            results += [output.detach() for output in self._captured.call(tensors)]
        return results

    def _backward_rows(self, rows: range) -> list[Tensor]:
        # A backward runs on the stream of its forward, so each branch needs a forward of its own.
        op = self._captured.op
        tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self._tensors]
        inputs, outputs = [tensors[index] for index in op.checked], self._captured.call(tensors)
        results = []
        with torch.autograd.set_multithreading_enabled(False):
            for row in rows:
                results += op.backward(outputs, inputs, self._cotangents.tensors(row), again=True)
        return results

    @functools.cached_property
    def forward(self) -> _Recording:
        return _Recording(self._inputs, self._forward_rows)

    @functools.cached_property
    def backward(self) -> _Recording:
        return _Recording(self._cotangents, self._backward_rows)


class GraphBatches:
    def __init__(self, graphs: Graphs, vector_op: VectorOp) -> None:
        self._graphs, self.vector_op = graphs, vector_op

    def shifted(self, coordinates: Tensor, values: Tensor) -> Tensor:
        self._graphs.load(self.vector_op)
        self.vector_op.op.pulse.enter("probe")
        return self._graphs.forward.play(coordinates, values)

    def rows(self, outputs: Tensor) -> Tensor:
        self._graphs.load(self.vector_op)
        self.vector_op.op.pulse.enter("probe")
        return self._graphs.backward.play(outputs, torch.ones_like(outputs))
