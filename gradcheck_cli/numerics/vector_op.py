"""The op as a map from one real vector to another, whatever its tensors' shapes and dtypes."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.isolation.messages import Place
from gradcheck_cli.ops.flat_op import Slot
from gradcheck_cli.ops.tensors import as_real, copy_of, real_size
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import coarsest, format_of

_SHORT_STEP, _LONG_STEP = 1e-3, 0.6  # relative; the second leaves a positive input positive


@dataclass(frozen=True)
class Block:
    """The coordinates of the flat vector that one tensor holds."""

    start: int
    stop: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def real_dtype(self) -> torch.dtype:
        return self.dtype.to_real()

    def element(self, coordinate: int) -> list[int]:
        """Returns the index, in the tensor's own shape, of a coordinate of the flat vector."""
        flat = (coordinate - self.start) // (2 if self.dtype.is_complex else 1)
        return [int(index) for index in np.unravel_index(flat, tuple(self.shape))]

    def shaped(self, flat: Tensor) -> Tensor:
        """This block of the last axis, as a new contiguous tensor of the block's own shape and dtype."""
        part = flat[..., self.span].to(self.real_dtype, copy=True, memory_format=torch.contiguous_format)
        lead = part.shape[:-1]
        if self.dtype.is_complex:
            return torch.view_as_complex(part.reshape((*lead, *self.shape, 2)))
        return part.reshape((*lead, *self.shape))


def blocks_of(tensors: Sequence[Tensor]) -> list[Block]:
    blocks, start = [], 0
    for tensor in tensors:
        blocks.append(Block(start, start + real_size(tensor), tensor.shape, tensor.dtype))
        start = blocks[-1].stop
    return blocks


def spacing(values: Tensor, blocks: Sequence[Block]) -> Tensor:
    """The distance from each value to the next number in its block's dtype."""
    result = torch.exp2(values.abs().log2_().floor_())
    for block in blocks:
        info = torch.finfo(block.real_dtype)
        result[..., block.span].clamp_(min=info.tiny).mul_(info.eps)
    return result


class VectorOp:
    """The op as y = f(x), where x joins all inputs that require grad and y all differentiable outputs.

    A "coordinate" is an index into x, and an "output" one into y. Vectors are float64, and hold only numbers
    that their tensors' dtypes can.
    """

    def __init__(self, op: OpUnderTest, tensors: Sequence[Tensor] | None = None) -> None:
        self.op = op
        self.tensors = list(op.flat.tensors if tensors is None else tensors)  # never handed to the op
        checked = [self.tensors[index] for index in op.checked]
        self.device = checked[0].device
        self.inputs = blocks_of(checked)
        self.slots: list[Slot] = [op.flat.slots[index] for index in op.checked]
        results = op.forward([copy_of(tensor) for tensor in self.tensors])
        self.kept = op.differentiable(results)  # the positions of the results that make up y
        self.tracked = [results[index].requires_grad for index in self.kept]
        self.outputs = blocks_of([results[index] for index in self.kept])
        self._output_devices = [results[index].device for index in self.kept]
        self.x = self.flatten(checked)
        self.y = self.flatten([results[index] for index in self.kept])
        dtypes = {block.real_dtype for block in (*self.inputs, *self.outputs)}
        self.dtype = functools.reduce(torch.promote_types, dtypes)
        self.uniform = len(dtypes) == 1
        self.format = coarsest(*(format_of(str(dtype)) for dtype in dtypes))

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a new vector of all their numbers."""
        parts = [as_real(tensor.detach()).reshape(-1) for tensor in tensors]
        if len(parts) == 1:
            return parts[0].to(self.device, torch.float64, copy=True)
        return torch.cat([part.to(self.device, torch.float64) for part in parts or [torch.zeros(0)]])

    @functools.cached_property
    def unit(self) -> Tensor:
        """A length for each coordinate: its own size, or its tensor's typical size if that is larger."""
        unit = self.x.abs().nan_to_num_(0.0, 0.0, 0.0)
        samples = [unit[block.span][:: max(1, block.size // 4096)] for block in self.inputs]
        on_host = torch.cat(samples).cpu().split([len(sample) for sample in samples])
        for block, sample in zip(self.inputs, on_host, strict=True):
            sample = sample[sample > 0]
            unit[block.span].clamp_(min=float(sample.median()) if len(sample) else 1.0)
        return unit

    @functools.cached_property
    def y_spacing(self) -> Tensor:
        """The distance from each output to the next number in its dtype."""
        return spacing(self.y, self.outputs)

    def spacing_at(self, coordinate: int) -> float:
        """Returns the distance from an input element to the next number in its dtype."""
        alone = replace(self.block_of(coordinate), start=0, stop=1)
        return float(spacing(self.x[coordinate : coordinate + 1], [alone]))

    def longest_step(self, coordinates: Tensor | int, *, short_steps: bool) -> Tensor:
        """Returns the largest step for these input elements. An op's length scale may be theirs, or 1."""
        unit = self.unit[coordinates]
        return unit * _SHORT_STEP if short_steps else unit.clamp(min=1.0) * _LONG_STEP

    def round(self, x: Tensor) -> Tensor:
        """Returns the nearest point that the inputs' dtypes can hold, which may be x itself."""
        parts = [x[..., block.span].to(block.real_dtype).double() for block in self.inputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def by_input(self, vector: Tensor) -> Sequence[Tensor]:
        """Splits a vector that is laid out as x into one part for each input."""
        parts: Sequence[Tensor] = vector.split([block.size for block in self.inputs])
        return parts

    def input_of(self, coordinate: int) -> int:
        """Returns the position of the checked input that holds this coordinate."""
        return bisect.bisect_right([block.stop for block in self.inputs], coordinate)

    def block_of(self, coordinate: int) -> Block:
        return self.inputs[self.input_of(coordinate)]

    def place(self, coordinate: int) -> Place:
        """Returns a coordinate as the user knows it: an input's name and an index."""
        index = self.input_of(coordinate)
        return Place(
            self.slots[index].name, self.slots[index].argument, self.inputs[index].element(coordinate)
        )

    @functools.cached_property
    def packed(self) -> set[int]:
        """The checked tensors that are real, and laid out as a new tensor of their shape would be."""
        return {
            index
            for index in self.op.checked
            if not (tensor := self.tensors[index]).is_complex()
            and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
            and tensor.untyped_storage().nbytes() == tensor.nbytes
        }

    def tensors_at(self, x: Tensor) -> list[Tensor]:
        """Returns new arguments for the op that hold x, each laid out as the original is."""
        blocks, tensors = dict(zip(self.op.checked, self.inputs, strict=True)), []
        for index, tensor in enumerate(self.tensors):
            if index in self.packed:  # in one step, since copying takes longer than a small op does
                values = x[blocks[index].span].view(tensor.shape)
                tensors.append(
                    values.to(
                        tensor.device, tensor.dtype, copy=True, memory_format=torch.contiguous_format
                    ).requires_grad_()
                )
                continue
            tensors.append(copy_of(tensor))
            if index in blocks:
                target = as_real(tensors[-1].detach())
                target.copy_(x[blocks[index].span].view(target.shape))
        return tensors

    def moved_to(self, x: Tensor) -> VectorOp:
        return VectorOp(self.op, self.tensors_at(x))

    def call(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self.op.forward(tensors)
        outputs = [results[index] for index in self.kept]
        if any(output.shape != block.shape for output, block in zip(outputs, self.outputs, strict=True)):
            raise ValueError("the shape of the output changed when an input was nudged")
        return outputs

    def cotangents(self, u: Tensor) -> list[Tensor]:
        return [
            block.shaped(u).to(device)
            for block, device in zip(self.outputs, self._output_devices, strict=True)
        ]

    def backward(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], u: Tensor) -> list[Tensor]:
        """Returns each checked tensor's gradient for the cotangent u, after `outputs = call(tensors)`."""
        return self.op.backward(outputs, [tensors[index] for index in self.op.checked], self.cotangents(u))

    @contextmanager
    def ignoring_errors(self) -> Iterator[None]:
        """Skips the rest of the block if the op raises, unless that has left the process unusable."""
        try:
            yield
        except Exception as error:
            self.op.carry_on_after(error)

    def values(self, x: Tensor) -> Tensor:
        """The outputs at x; NaN if the op rejects x, as it may when a step leaves its domain."""
        with self.ignoring_errors():
            return self.flatten(self.call(self.tensors_at(x)))
        return torch.full_like(self.y, torch.nan)

    def vjp(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs at x, and what a backward of its own gives for the cotangent u."""
        tensors = self.tensors_at(x)
        outputs = self.call(tensors)
        values = self.flatten(outputs)
        with torch.autograd.set_multithreading_enabled(False):
            return values, self.flatten(self.backward(outputs, tensors, u))

    def values_and_gradient(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """As `vjp`, with NaN if the op rejects x."""
        with self.ignoring_errors():
            return self.vjp(x, u)
        return torch.full_like(self.y, torch.nan), torch.full_like(self.x, torch.nan)

    def gradient(self, u: Tensor, x: Tensor | None = None) -> Tensor:
        """Returns the backward's result for the cotangent u, at x or else at the op's own inputs."""
        return self.values_and_gradient(self.x if x is None else x, u)[1]

    def gradient_of(self, output: int, x: Tensor | None = None) -> Tensor:
        """Returns the backward's gradient of one output element."""
        return self.gradient(self.one_hot(output), x)

    def one_hot(self, output: int) -> Tensor:
        u = torch.zeros_like(self.y)
        u[output] = 1.0
        return u
