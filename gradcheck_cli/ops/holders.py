"""Names the tensors inside an argument or a module, and swaps others in. `reach.py` also follows code."""

from __future__ import annotations

import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from gradcheck_cli.torch_internals import tensor_stores
from gradcheck_cli.torch_internals.autograd import after_this_backward

FRAMEWORKS = {"torch", "triton", "numpy", "builtins", "logging", "unittest", "_pytest"}
_DEEPEST = 8  # objects that refer to each other would never end


class Held(NamedTuple):
    """A place that holds a tensor."""

    name: str
    store: Any  # store[key] is the tensor
    key: Any

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.store[self.key]
        return tensor


@dataclass(frozen=True)
class Attributes:
    """An object as a store, even if it is frozen or has slots."""

    owner: object

    def slots(self) -> list[str]:
        """Returns the names of the slots that hold a value."""
        bases = (vars(base) for base in type(self.owner).__mro__ if "__slots__" in vars(base))
        filled = []
        for name, member in (item for members in bases for item in members.items()):
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    member.__get__(self.owner)
                    filled.append(name)
        return filled

    def __getitem__(self, name: str) -> Any:
        return object.__getattribute__(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)


@dataclass(frozen=True)
class _TupleAt:
    """The tuple at `store[key]` as a store. It is built anew for each change."""

    store: Any
    key: Any

    def __getitem__(self, index: int) -> Any:
        return self.store[self.key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self.store[self.key]
        self.store[self.key] = getattr(old, "_make", type(old))([*old[:index], value, *old[index + 1 :]])


def module_of(fn: object) -> Module | None:
    """Returns the module that `fn` is, or is a method of."""
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, Module) else None


def held_tensors(holder: object) -> Iterator[Held]:
    """Yields where an object holds each tensor, at any depth. A tied one appears once for each place."""
    if not isinstance(holder, Tensor | tuple):
        for held in tensors_within(holder, ""):
            yield held._replace(name=held.name.removeprefix("."))


def tensors_within(value: object, name: str) -> Iterator[Held]:
    """Yields each tensor in a value, named as Python would reach it, such as `batch.features[0]`."""
    return _within([value], 0, name, ())


def _within(store: Any, key: Any, name: str, outer: tuple[int, ...]) -> Iterator[Held]:
    value = store[key]
    if isinstance(value, Tensor):
        yield Held(name, store, key)
    elif isinstance(value, Module):
        for kind in range(2):  # all parameters, then all buffers
            for path, module in value.named_modules():
                own, prefix = tensor_stores(module)[kind], f"{name}.{path}" if path else name
                yield from (Held(f"{prefix}.{k}", own, k) for k, t in own.items() if isinstance(t, Tensor))
    elif id(value) not in outer and len(outer) < _DEEPEST:
        inner, parts = _parts_of(store, key)
        for part, suffix in parts:
            yield from _within(inner, part, name + suffix, (*outer, id(value)))


def _parts_of(store: Any, key: Any) -> tuple[Any, list[tuple[Any, str]]]:
    """Returns `store[key]` as a store, with each of its keys and how Python writes that."""
    value = store[key]
    if isinstance(value, tuple):
        suffixes = [f".{field}" for field in getattr(value, "_fields", ())]
        return _TupleAt(store, key), list(enumerate(suffixes or [f"[{at}]" for at in range(len(value))]))
    if isinstance(value, list):
        return value, [(at, f"[{at}]") for at in range(len(value))]
    if isinstance(value, dict | UserDict):
        return value, [(part, f"[{part!r}]") for part in value]
    package = str(type(value).__module__).partition(".")[0]
    is_own = package == "__main__" or not (package in FRAMEWORKS or package in sys.stdlib_module_names)
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if isinstance(value, type) or not (is_own or is_record):
        return None, []
    attributes = Attributes(value)
    return attributes, [(name, f".{name}") for name in (*getattr(value, "__dict__", ()), *attributes.slots())]


def with_stand_ins(
    call: Callable[..., Any], places: list[tuple[Held, int]], restore: bool
) -> Callable[..., Any]:
    """Wraps `call` to put its tensors in their holders first, like a cheap torch.func.functional_call."""
    if not places:
        return call
    targets = [(held.store, held.key, slot) for held, slot in places]
    originals = [(held.store, held.key, held.tensor) for held, _ in places]

    def put(tensors: tuple[Tensor, ...]) -> None:
        for store, key, slot in targets:
            store[key] = tensors[slot]

    def put_back() -> None:
        for store, key, original in originals:
            store[key] = original

    return placing(call, put, put_back if restore else None)


def placing(
    call: Callable[..., Any], put: Callable[[tuple[Tensor, ...]], None], put_back: Callable[[], None] | None
) -> Callable[..., Any]:
    """Wraps a flat call so that its tensors are in place while it runs.

    They are there for its backward too, which may run a module again, or fill its parameters' `.grad`.
    Without `put_back` they stay there afterwards.
    """

    def call_with_stand_ins(*tensors: Tensor) -> Any:
        def before_backward(cotangents: object) -> None:
            put(tensors)
            if put_back:
                after_this_backward(put_back)

        put(tensors)
        try:
            outputs = call(*tensors)
        finally:
            if put_back:
                put_back()
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(before_backward)
        return outputs

    return call_with_stand_ins
