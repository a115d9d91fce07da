"""Hands guarded memory to foreign code, and ordinary memory to torch's own kernels.

Whatever an aten op allocates moves into a guarded block, where any other code will find it. An aten op reads
ordinary copies instead: torch may rely on its allocator's alignment and padding, and is not under test.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from gradcheck_cli.checks.memory.probes.allocations import Allocations, as_vector, is_ordinary, repoint
from gradcheck_cli.ops.tensors import tensors_among
from gradcheck_cli.torch_internals import (
    intercepting_operators,
    is_overload,
    not_intercepting,
    run_kernel_intercepted,
    run_operator,
    schema_of,
    set_lazy_bits,
)

_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RESIZE = {"resize_", "resize_as_"}
_TORCH_HAS = "?bBhilqefdFD"  # numpy's type codes
# For each storage that a result may alias, the storage that it must end up on, and how many bytes in.
_Homes = dict[UntypedStorage, tuple[UntypedStorage, int]]


@functools.cache
def _name(func: Any) -> str:
    return str(schema_of(func).name.partition("::")[2])


@functools.cache
def _reads_values(func: Any) -> bool:
    """Whether a copy will do as the op's input. Not so if it cares about a tensor's shape or storage."""
    name = _name(func)
    about_storage = "as_strided" in name or "storage" in name or name == "is_set_to"
    about_shape = name.endswith("_like") or name.startswith("new_")
    return not (func.is_view or torch.Tag.inplace_view in func.tags or about_storage or about_shape)


@functools.cache
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    parameters = enumerate(schema_of(func).arguments)
    return [(at, each.name) for at, each in parameters if each.alias_info and each.alias_info.is_write]


def _swapped(value: Any, swap: Callable[[Tensor], Tensor]) -> Any:
    """Returns the argument with `swap` applied to each tensor in it."""
    if isinstance(value, (list, tuple)):
        return [_swapped(item, swap) for item in value]
    return swap(value) if isinstance(value, Tensor) else value


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = _written_parameters(func)
    return tensors_among([args[at] if at < len(args) else kwargs.get(name) for at, name in parameters])


def _ordinary_copy(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a copy of just the bytes that the tensor spans, and where in its storage they begin."""
    first = int(tensor.storage_offset())
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.clone(), first * tensor.element_size()
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    copy = as_vector(tensor.untyped_storage(), tensor.dtype)[first : first + count].clone()
    copy = set_lazy_bits(copy.as_strided(tensor.shape, tensor.stride()), like=tensor)
    return copy, first * tensor.element_size()


@contextlib.contextmanager
def guarding(allocations: Allocations) -> Iterator[None]:
    """Has `allocations` place whatever torch allocates, and hear of each storage that is resized."""
    resize = UntypedStorage.resize_

    def noted_resize(storage: UntypedStorage, size: int) -> Any:
        allocations.note_resizing(storage)
        return resize(storage, size)

    with (
        mock.patch.object(UntypedStorage, "resize_", noted_resize),
        intercepting_operators(_Guard(allocations).handle),
    ):
        yield


def numpy_poisoned(allocations: Allocations) -> contextlib.AbstractContextManager[object]:
    """Has `allocations` poison what numpy.empty returns. Arrays get no guards."""

    def poisoning(allocate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(allocate)
        def poisoned(*args: Any, **kwargs: Any) -> Any:
            array = allocate(*args, **kwargs)
            if type(array) is np.ndarray and array.dtype.char in _TORCH_HAS and array.dtype.isnative:
                with not_intercepting():
                    allocations.poison_in_place(torch.from_numpy(array), f"numpy.{allocate.__name__}")
            return array

        return poisoned

    return mock.patch.multiple(np, empty=poisoning(np.empty), empty_like=poisoning(np.empty_like))


@dataclass
class _Guard:
    allocations: Allocations

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_among(args, *kwargs.values())
        if not is_overload(func) or not all(map(is_ordinary, tensors)):
            return run_operator(func, args, kwargs)
        if func.namespace != "aten" and tensors:
            return run_kernel_intercepted(self.handle, func, tensors, args, kwargs)
        return self._run_torch_op(func, args, kwargs, tensors)

    def _run_torch_op(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Runs an aten op on ordinary copies, and moves what it allocates or grows into guarded blocks."""
        name = _name(func)
        written = _written_by(func, args, kwargs)
        sizes = [tensor.untyped_storage().nbytes() for tensor in written]
        # lift_fresh announces its argument, which torch.tensor has just made.
        given = [] if name == "lift_fresh" else [tensor.untyped_storage() for tensor in tensors]
        homes: _Homes = {storage: (storage, 0) for storage in given}

        def shield(tensor: Tensor) -> Tensor:
            if not self._is_exposed(tensor) or any(tensor is own for own in written):
                return tensor
            copy, shift = _ordinary_copy(tensor)
            homes[copy.untyped_storage()] = tensor.untyped_storage(), shift
            return copy

        if _reads_values(func):
            args = _swapped(args, shield)
            kwargs = {key: _swapped(value, shield) for key, value in kwargs.items()}
        result = self._call(func, args, kwargs, written)
        del args, kwargs

        for tensor, size in zip(written, sizes, strict=True):
            if name != "set_" and tensor.untyped_storage().nbytes() > size:
                kept = size if name in _RESIZE else None
                repoint(tensor, self.allocations.admit(tensor, "scratch", name, written=kept))
        if not written:
            for tensor in filter(is_ordinary, tensors_among(result)):
                self._settle(tensor, name, homes)
        return result

    def _is_exposed(self, tensor: Tensor) -> bool:
        """Whether torch's kernel could trip over this tensor's guard.

        Whole pages, as most large tensors are, lie just as torch's own allocator might have put them.
        """
        odd = tensor.untyped_storage().nbytes() % mmap.PAGESIZE != 0
        return odd and tensor.numel() > 0 and self.allocations.guards(tensor)

    def _call(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        pinned = [
            (tensor, (tensor.storage_offset(), tensor.shape, tensor.stride()))
            for tensor in written
            if self.allocations.guards(tensor)
        ]
        try:
            return run_operator(func, args, kwargs)
        except RuntimeError as error:
            if not pinned or "not resizable" not in str(error):
                raise
        # A guarded storage cannot grow, so the op gets one that can.
        for tensor, geometry in pinned:
            tensor.set_(tensor.untyped_storage().clone(), *geometry)
        return self._call(func, args, kwargs, written)

    def _settle(self, tensor: Tensor, name: str, homes: _Homes) -> None:
        """Moves a result onto the guarded storage that it aliases, or onto a new one."""
        storage = tensor.untyped_storage()
        if storage not in homes:
            if not storage.resizable():
                return  # the memory is someone else's, such as a numpy array's
            written = 0 if name in _EMPTY else None
            made_by = "tensor" if name == "lift_fresh" else name
            homes[storage] = self.allocations.admit(tensor, "scratch", made_by, written=written), 0
        home, shift = homes[storage]
        if home is not storage:
            repoint(tensor, home, shift)
