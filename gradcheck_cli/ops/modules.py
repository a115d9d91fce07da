"""Readies an nn.Module for a trial: a copy of its own, cast, with its lazy parameters made."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradcheck_cli.ops.holders import module_of, module_tensors
from gradcheck_cli.torch_internals import convert_tensors, tensor_stores


def copy_of_module(op: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a deep copy of a module or its method, and any other op as it is.

    The copy shares what cannot be copied, such as a lock, a library's handle or a tensor with history.
    """
    module = module_of(op)
    if module is None:
        return op
    parts = {id(part): part for part in module.modules()}
    shared = {
        id(value): value
        for part in parts.values()
        for value in vars(part).values()
        if not _can_copy(value, parts)
    }
    return copy.deepcopy(op, shared)


def _can_copy(value: object, leaving_out: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(leaving_out))
    except Exception:  # each kind of object refuses in its own way
        return False
    return True


def cast_if_module(op: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """Returns the op, with its module, if it has one, moved in place to this dtype and device."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        # Module.to would drop the imaginary parts of complex parameters in a real trial.
        if tensor.is_complex():
            return tensor.to(device, torch.promote_types(dtype, torch.complex64))
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    if (module := module_of(op)) is not None:
        convert_tensors(module, cast)
    return op


def initialize_lazy_modules(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Calls the op once if it has lazy parameters, which makes them."""
    if any(map(is_lazy, module_tensors(op).values())):
        with torch.no_grad():
            op(*args, **kwargs)


@contextmanager
def left_as_it_was(module: torch.nn.Module, sparing: Container[int]) -> Iterator[None]:
    """Undoes what calls do to one module: running statistics, cached attributes, lazy initialisation.

    Meanwhile it has copies of its buffers and lazy parameters, except those whose id is in `sparing`.
    """
    kind, attributes = type(module), vars(module)
    tables = [attributes, *(value for value in attributes.values() if type(value) in (dict, OrderedDict))]
    saved = [(table, dict(table)) for table in tables]
    parameters, buffers = tensor_stores(module)
    changeable = [
        (store, name, tensor)
        for store in (parameters, buffers)
        for name, tensor in store.items()
        if tensor is not None and id(tensor) not in sparing and (store is buffers or is_lazy(tensor))
    ]
    try:
        for store, name, tensor in changeable:
            store[name] = _twin(tensor)
        yield
    finally:
        for store, name, tensor in changeable:
            store[name] = tensor
        for table, contents in saved:
            table.clear()
            table.update(contents)
        if type(module) is not kind:
            module.__class__ = kind


def _twin(tensor: Any) -> Any:
    kind = type(tensor)
    return kind(tensor.requires_grad, tensor.device, tensor.dtype) if is_lazy(tensor) else tensor.clone()
