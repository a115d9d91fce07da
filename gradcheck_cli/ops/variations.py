"""Makes the inputs of a case: other sizes, hard values or a frozen input."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatOp, SetupError
from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.plans.cases import Case, Resize
from gradcheck_cli.torch_internals import pytree

IGNORED_LABEL = -100  # torch's own ignore_index
_LARGE = 128.0  # its exp overflows float32, and its square fits float16
_SUMS_TO_ONE = 0.05


def empty_in_layout_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a dense tensor whose axes lie in memory in the same order, since a kernel may rely on that."""
    order = list(range(like.dim()))
    if not like.is_contiguous() and 0 not in like.stride():
        order.sort(key=like.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _standing_in_for(tensor: Tensor, values: Tensor) -> Tensor:
    return empty_in_layout_of(tensor, values.shape).copy_(values).requires_grad_(tensor.requires_grad)


def _pairing(tensor: Tensor, axis: int) -> tuple[int, int] | None:
    """Returns how to split the axis, if it holds each number twice: in two halves, or side by side.

    Tables of rotary angles do, and a kernel may read only one of each pair. A mask does so by chance.
    """
    if not tensor.is_floating_point() or tensor.shape[axis] % 2 or len(tensor.unique()) <= 2:
        return None
    along = tensor.movedim(axis, -1)
    if torch.equal(along, along[..., :1].expand_as(along)):
        return None
    if torch.equal(*along.chunk(2, -1)):
        return 2, -1
    return (-1, 2) if torch.equal(along[..., ::2], along[..., 1::2]) else None


def _resampled(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Returns the first slices along the axis, and then random ones, so that values keep to their domain."""
    split = _pairing(tensor, axis)
    if split and length % 2:
        raise SetupError("an input holds each of its numbers twice, so its length must be even")
    # A column for each slice, or for each pair of slices.
    slices = torch.arange(tensor.shape[axis]).view(split or (1, -1))
    slices = slices.T if split == (-1, 2) else slices
    old, new = slices.shape[1], length // len(slices)
    more = torch.randint(old, (max(0, new - old),), generator=torch.Generator().manual_seed(length))
    chosen = slices[:, torch.cat([torch.arange(min(old, new)), more])]
    index = (chosen.T if split == (-1, 2) else chosen).flatten()
    is_float = tensor.is_floating_point()
    result = tensor.index_select(axis, (index if is_float else index.sort().values).to(tensor.device))
    is_distribution = is_float and tensor.min() >= 0 and (tensor.sum(axis) - 1).abs().max() < _SUMS_TO_ONE
    return result / result.sum(axis, keepdim=True) if is_distribution else result


def resized_tensor(tensor: Tensor, resizes: Sequence[Resize]) -> Tensor:
    """Returns the tensor with each axis of an old length at the new one."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor
    result = tensor.detach()
    top = int(tensor.max()) if tensor.dtype in (torch.int32, torch.int64) else math.inf
    for old, new, only in resizes:
        for axis in range(-tensor.dim(), 0):
            if tensor.shape[axis] == old and only in (None, axis):
                result = _resampled(result, axis, new)
        if top < old:  # its numbers may be labels below that size
            result = result.clamp(max=new - 1)
        elif top == old:  # or lengths up to it
            result = result.clamp(max=new).masked_fill(result == old, new)
    if result.shape == tensor.shape:
        return result.requires_grad_(tensor.requires_grad)
    return _standing_in_for(tensor, result)


def in_sizes_of(case: Case | None, arguments: Any) -> Any:
    """Returns the arguments at the case's sizes. A tensor that is passed twice stays one tensor."""
    if case is None or not (resizes := case.resizes):
        return arguments
    numbers = {old: new for old, new, axis in resizes if axis is None and case.kind != "shape"}
    made: dict[int, Tensor] = {}

    def change(value: Any) -> Any:
        if isinstance(value, Tensor):
            return made.setdefault(id(value), resized_tensor(value, resizes))
        if isinstance(value, torch.Size):
            return torch.Size(map(change, value))
        return numbers.get(value, value) if type(value) is int else value

    return pytree().tree_map(change, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


def longest_axis(tensor: Tensor) -> int:
    """Returns the longest axis, and of several the last."""
    return max(reversed(range(tensor.dim())), key=tensor.size)


def _with_frequent_values(indices: Tensor) -> Tensor:
    """Redraws the slices along the longest axis: the first is half of them, the next a sixth, and so on."""
    axis = longest_axis(indices)
    length = indices.shape[axis]
    places = torch.randperm(length, generator=torch.Generator().manual_seed(length))
    return indices.index_select(axis, ((length - 1) // (places + 1) - 1).clamp(min=0).to(indices.device))


def for_frequent_indices(cotangent: Tensor, indices: Tensor) -> Tensor:
    """Returns a cotangent with which a sum over equal indices is far off, if it is kept in 16 bits.

    Terms of one sign make the sum grow. Equal terms are each rounded the same way, in any order, so their
    errors add up too. A quarter of the columns keep unequal terms, which show if two are mixed up.
    """
    length = max(indices.shape)
    # A float32 sum of thousands of equal terms would leave float32's error bars.
    if cotangent.dtype in (torch.bfloat16, torch.float16) and length in cotangent.shape:
        first = cotangent.narrow(cotangent.shape.index(length), 0, 1)
        cotangent = torch.where(first > -1, first, cotangent)
    return cotangent.abs().to(cotangent.dtype)


def with_hard_values(tensor: Tensor, kind: str) -> Tensor:
    if kind == "frequent":
        return _standing_in_for(tensor, _with_frequent_values(tensor))
    values = tensor.detach().clone(memory_format=torch.contiguous_format)
    rows = values.view(-1, values.shape[-1] if values.dim() else 1)
    half = rows.shape[1] // 2
    masked = -torch.inf if values.is_floating_point() else 0
    places: dict[str, tuple[Tensor, float]] = {
        "zeros": (values.view(-1)[::3], 0),
        "zero-row": (rows[0], 0),
        "masked-start": (rows[0, :half], masked),
        "masked-end": (rows[0, half:], masked),
        "masked-row": (rows[0], masked),
        "true-row": (rows[0], 1),
        "ignored": (values.view(-1)[::3], IGNORED_LABEL),
        "all-ignored": (values, IGNORED_LABEL),
    }
    if kind == "ties":
        rows[:, 1::2] = rows[:, : 2 * half : 2].clone()
    elif kind == "large":
        values *= _LARGE / (largest(values) or 1.0)
    else:
        places[kind][0].fill_(places[kind][1])
    return _standing_in_for(tensor, values)


def with_frozen(flat: FlatOp, names: Collection[str]) -> FlatOp:
    pairs = zip(flat.tensors, flat.slots, strict=True)
    return replace(flat, tensors=tuple(t.detach() if slot.name in names else t for t, slot in pairs))


def position_of(name: str | None, flat: FlatOp) -> int:
    """Returns where the input that a case names lies among the op's tensors."""
    names = [slot.name for slot in flat.slots]
    if name not in names:
        raise SetupError(f"the case names {name}, which is no input; they are {', '.join(names)}")
    return names.index(name)


def with_values_of(case: Case | None, flat: FlatOp) -> FlatOp:
    if case is None or case.input is None:
        return flat
    tensors, at = list(flat.tensors), position_of(case.input, flat)
    tensors[at] = tensors[at].detach() if case.kind == "frozen" else with_hard_values(tensors[at], case.kind)
    return replace(flat, tensors=tuple(tensors))
