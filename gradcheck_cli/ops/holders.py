"""Tensors that an object holds: a module's parameters and buffers, or a dataclass's fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from gradcheck_cli.torch_internals import tensor_stores


class Held(NamedTuple):
    name: str
    store: Any  # store[key] is the tensor
    key: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.store[self.key]
        return tensor


def module_of(fn: object) -> Module | None:
    """Returns the module that `fn` is, or is a method of."""
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, Module) else None


def held_tensors(holder: object) -> Iterator[Held]:
    """Yields where a module or dataclass holds each tensor. A tied one appears once for each place."""
    if isinstance(holder, Module):
        for kind in range(2):  # all parameters, then all buffers
            for prefix, module in holder.named_modules():
                yield from _tensors_in(tensor_stores(module)[kind], f"{prefix}." if prefix else "")
    elif dataclasses.is_dataclass(holder):
        yield from _tensors_in(getattr(holder, "__dict__", {}), "")


def _tensors_in(store: Any, prefix: str) -> list[Held]:
    return [Held(prefix + key, store, key) for key, value in store.items() if isinstance(value, Tensor)]


def with_stand_ins(
    call: Callable[..., Any], places: list[tuple[Held, int]], restore: bool
) -> Callable[..., Any]:
    """Wraps `call` to put its tensors in their holders first, like a cheap torch.func.functional_call."""
    if not places:
        return call
    targets = [(held.store, held.key, slot) for held, slot in places]
    originals = [(held.store, held.key, held.tensor) for held, _ in places] if restore else []

    def call_with_stand_ins(*tensors: Tensor) -> Any:
        for store, key, slot in targets:
            store[key] = tensors[slot]
        try:
            return call(*tensors)
        finally:
            for store, key, original in originals:
                store[key] = original

    return call_with_stand_ins
