"""Makes the inputs of a case: other sizes, hard values or a frozen input."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatOp, SetupError
from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.plans.cases import LARGE_INDEX, Case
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


def resized_tensor(tensor: Tensor, resizes: Sequence[tuple[int, int, int | None]]) -> Tensor:
    """Returns the tensor at other sizes. A resize is an old length, a new one, and an axis or None."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor
    result, is_index = tensor.detach(), tensor.dtype in (torch.int32, torch.int64)
    top = int(tensor.max()) if is_index else 0
    for old, new, only in resizes:
        for axis in range(-tensor.dim(), 0):
            if tensor.shape[axis] == old and only in (None, axis):
                result = _resampled(result, axis, new)
        # Whole numbers may be labels below that size, or lengths up to it.
        if is_index and top <= old:
            result = (
                result.clamp(max=new - 1)
                if top < old
                else result.clamp(max=new).masked_fill(result == old, new)
            )
    return (
        _standing_in_for(tensor, result)
        if result.shape != tensor.shape
        else result.requires_grad_(tensor.requires_grad)
    )


def resized(arguments: Any, resizes: Sequence[tuple[int, int, int | None]], *, numbers: bool) -> Any:
    """Returns the arguments with each old size changed to the new. `numbers` changes plain ones too."""
    plain = {old: new for old, new, only in resizes if numbers and only is None}
    made: dict[int, Tensor] = {}

    def change(value: Any) -> Any:
        if isinstance(value, Tensor):
            return made.setdefault(id(value), resized_tensor(value, resizes))
        if isinstance(value, torch.Size):
            return torch.Size(map(change, value))
        return plain.get(value, value) if type(value) is int else value

    return pytree().tree_map(change, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


def in_sizes_of(case: Case | None, arguments: Any) -> Any:
    if case is None or not case.resizes:
        return arguments
    resizes = [(each.old, each.new, each.axis) for each in case.resizes]
    return resized(arguments, resizes, numbers=case.kind == "size")


def longest_axis(tensor: Tensor) -> int:
    """Returns the longest axis, and of several the last."""
    return max(reversed(range(tensor.dim())), key=tensor.size)


def _with_frequent_values(indices: Tensor) -> Tensor:
    """Redraws the slices along the longest axis: the first is half of them, the next a sixth, and so on."""
    axis = longest_axis(indices)
    length = indices.shape[axis]
    places = torch.randperm(length, generator=torch.Generator().manual_seed(length))
    return indices.index_select(axis, ((length - 1) // (places + 1) - 1).clamp(min=0).to(indices.device))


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


def with_values_of(case: Case | None, flat: FlatOp) -> FlatOp:
    if case is None or case.resizes or case.kind in ("config", LARGE_INDEX):
        return flat
    names = [slot.name for slot in flat.slots]
    if case.subject not in names:
        raise SetupError(f"the case {case} names no input; they are {', '.join(names)}")
    if case.kind == "frozen":
        return with_frozen(flat, [case.subject])
    pairs = zip(flat.tensors, names, strict=True)
    return replace(
        flat, tensors=tuple(with_hard_values(t, case.kind) if n == case.subject else t for t, n in pairs)
    )
