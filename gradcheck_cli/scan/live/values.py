"""Copies and checksums of the tensors in a step. None of them touches a generator or a graph."""

from __future__ import annotations

import cmath
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import NUMBERS_AT_ONCE
from gradcheck_cli.ops.tensors import as_real, is_inexact
from gradcheck_cli.rounding.formats import FLOAT64, Format, coarsest, format_of
from gradcheck_cli.torch_internals.graph import is_plain

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXCERPT = 2**14
now = itertools.count().__next__  # a clock, which only tells what came first


def is_finite(tensor: object) -> bool:
    """Whether it holds no NaN or infinity. What cannot be read counts as finite."""
    if not isinstance(tensor, Tensor) or not is_plain(tensor) or not is_inexact(tensor):
        return True
    values = tensor.detach() if tensor.requires_grad else tensor
    if values.element_size() == 1:
        values = values.float()
    # A sum is one quick pass, but can itself overflow.
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def checksum(tensor: Tensor) -> int:
    """Returns a number that follows the tensor's bits and their order. Version counters miss raw writes."""
    flat = as_real(tensor.detach()).resolve_neg().contiguous().view(-1)
    if len(flat) < 2:
        flat = flat.new_empty(len(flat)).copy_(flat)  # whose stride is 1
    blocks = flat.view(_INTEGERS[flat.element_size()]).split(NUMBERS_AT_ONCE)
    return hash(tuple(int(block.sum() * 31 + block[::3].sum()) for block in blocks))


class Checksummed:
    """A tensor that must keep its values until a backward has read it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.moment, self._checksum = tensor.detach(), now(), checksum(tensor)

    def has_changed(self) -> bool:
        """Whether its bits are others than when this was last asked. Freed memory counts as unchanged."""
        before = self._checksum
        self._checksum = checksum(self.tensor) if is_plain(self.tensor) else before
        return self._checksum != before


def excerpt(tensor: Tensor) -> Tensor:
    """Returns a copy of evenly spread entries, for where a whole one would cost too much."""
    flat = tensor.detach().flatten()
    # An odd stride visits every column of a row whose length is a power of two.
    return flat[:: len(flat) // _EXCERPT | 1].clone()


def rounding_of(dtypes: Iterable[torch.dtype]) -> Format:
    inexact = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return coarsest(FLOAT64, *(format_of(str(dtype)) for dtype in inexact))


@dataclass(frozen=True, eq=False)
class HostCopy:
    """A tensor's values on the host, with what it takes to make that tensor again."""

    values: Tensor  # with one entry along each dimension that was expanded
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    is_parameter: bool

    @classmethod
    def of(cls, tensor: Tensor) -> HostCopy:
        base = tensor.detach().resolve_conj().resolve_neg()
        for axis, stride in enumerate(tensor.stride()):
            base = base.narrow(axis, 0, 1) if stride == 0 and tensor.shape[axis] else base
        strides = base.contiguous().stride() if _overlaps(base) else base.stride()
        return cls(
            base.to("cpu", copy=True),
            tuple(tensor.shape),
            strides,
            tensor.device,
            tensor.requires_grad,
            isinstance(tensor, torch.nn.Parameter),
        )

    @property
    def is_expanded(self) -> bool:
        return self.shape != tuple(self.values.shape)

    def base(self) -> Tensor:
        """Returns a new tensor with the same strides, but not expanded."""
        like = self.values
        return torch.empty_strided(like.shape, self.strides, dtype=like.dtype, device=self.device).copy_(like)

    def fresh(self) -> Tensor:
        return self.base().expand(self.shape) if self.is_expanded else self.base()


def host_copies(tensors: Iterable[Any]) -> list[Tensor | None]:
    """Returns the values alone, or None for what is no dense tensor."""
    return [tensor.detach().to("cpu", copy=True) if is_plain(tensor) else None for tensor in tensors]


def _overlaps(tensor: Tensor) -> bool:
    """Whether two entries may share their memory, as after `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
