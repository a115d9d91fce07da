"""Finds the tensors inside containers, objects and modules, and puts other tensors in their places."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.torch_internals import tensor_stores
from gradcheck_cli.torch_internals.autograd import after_this_backward

Put = Callable[[Any], None]  # replaces one value where it is held
Part = tuple[Any, Put | None]  # a value, with a way to replace it if there is one

# Packages whose objects hold nothing of the user's, apart from torch's modules.
_FRAMEWORKS = {"torch", "triton", "numpy", "numba", "gradcheck_cli"}
LIBRARIES = {*_FRAMEWORKS, "builtins", "logging", "unittest", "_pytest"}
PLAIN = (str, bytes, int, float, complex, type(None))
_MOST_OBJECTS = 200_000
_DEEPEST = 8  # objects that refer to each other would never end


def is_from_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in LIBRARIES


def own_dict(holder: Any) -> dict[str, Any]:
    """Returns an object's `__dict__`, past any `__getattribute__` of its own."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _filled_slots(holder: Any) -> dict[str, Any]:
    """Returns the values of an object's `__slots__`."""
    filled = {}
    for members in map(vars, type(holder).__mro__):
        for name, member in members.items() if "__slots__" in members else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    filled[name] = member.__get__(holder)
    return filled


def items_of(store: Any, items: Iterable[tuple[Any, Any]]) -> list[Part]:
    """Returns the parts that a list or a mapping holds under these keys."""
    return [(value, functools.partial(operator.setitem, store, key)) for key, value in items]


def attributes_of(holder: Any) -> Iterator[Part]:
    """Yields an object's class and what holds its attributes, even if it is frozen or has slots."""
    yield from ((type(holder), None), (own_dict(holder), None))
    for name, value in _filled_slots(holder).items():
        yield value, functools.partial(object.__setattr__, holder, name)
    if issubclass(type(holder), torch.jit.ScriptModule):  # which keeps these on the C++ side
        yield from ((child, None) for child in holder.children())
        for store in tensor_stores(holder):
            yield from items_of(store, store.items())


class Holders:
    """Every place that holds a tensor, at any depth inside the roots. Finding them runs no user's code."""

    def __init__(self, *roots: Any) -> None:
        objects: dict[int, Any] = {}  # by id, the nearest first
        parts: list[Part] = []
        queue = deque(roots)
        while queue and len(objects) < _MOST_OBJECTS:
            holder = queue.popleft()
            # What else is imported says nothing of the op.
            if not (id(holder) in objects or holder is sys.modules or issubclass(type(holder), PLAIN)):
                objects[id(holder)] = holder
                parts += (inside := list(self._parts_of(holder)))
                queue += (value for value, _ in inside)
        self._changed: list[tuple[Any, Put]] = []
        self._keep(list(objects.values()), parts)

    def _keep(self, objects: list[Any], parts: list[Part]) -> None:
        """Keeps what is needed of all that was met. The rest of the user's objects must be free to die."""
        self.tensors = {id(each): each for each in objects if issubclass(type(each), Tensor)}
        self._places = [(value, put) for value, put in parts if put and _tensors_in(value)]

    def _parts_of(self, holder: Any) -> Iterator[Part]:
        """Yields what the holder refers to directly, as far as the walk is to follow it."""
        kind = type(holder)
        if issubclass(kind, dict):
            yield from items_of(holder, dict.items(holder))
        elif issubclass(kind, list):
            yield from items_of(holder, enumerate(list.copy(holder)))
        if issubclass(kind, tuple):
            yield from ((part, None) for part in holder)
        elif issubclass(kind, Module) or not (
            is_from_library(kind) or kind is OrderedDict or issubclass(kind, Tensor | ModuleType)
        ):
            yield from attributes_of(holder)

    def substitution(self, originals: Iterable[Tensor]) -> Callable[[Mapping[int, Tensor]], None] | None:
        """Returns a function that swaps these tensors wherever they are held, or None if nowhere.

        It takes their stand-ins, keyed by the id of each original.
        """
        wanted = set(map(id, originals))
        places = [place for place in self._places if wanted.intersection(map(id, _tensors_in(place[0])))]

        def substitute(stand_ins: Mapping[int, Tensor]) -> None:
            self.restore()
            self._changed = places
            for value, put in places:
                put(_with_stand_ins(value, stand_ins))

        return substitute if places else None

    def restore(self) -> None:
        """Undoes the latest substitution."""
        for value, put in self._changed:
            put(value)
        self._changed = []

    def around(
        self,
        call: FlatFunction,
        positions: Mapping[int, int],
        *,
        restore: bool,
        constants: Mapping[int, Tensor] | None = None,
    ) -> FlatFunction:
        """Wraps a flat call so that its tensors stand in for the held ones, as in torch.func.functional_call.

        By the id of an original, `positions` says which of them replaces it, and `constants` gives a stand-in
        for every call. They are in place for the backward too, which may run a module again or fill its
        parameters' `.grad`. Without `restore` they stay there afterwards.
        """
        fixed = dict(constants or {})
        originals = [tensor for key, tensor in self.tensors.items() if key in positions or key in fixed]
        if (substitute := self.substitution(originals)) is None:
            return call

        def call_with_stand_ins(*tensors: Tensor) -> tuple[Tensor, ...]:
            stand_ins = fixed | {key: tensors[at] for key, at in positions.items()}

            def before_backward(cotangents: object) -> None:
                substitute(stand_ins)
                if restore:
                    after_this_backward(self.restore)

            substitute(stand_ins)
            try:
                outputs = call(*tensors)
            finally:
                if restore:
                    self.restore()
            for output in outputs:
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(before_backward)
            return outputs

        return call_with_stand_ins


def _tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors for which a place must be rewritten: its own, or those in a tuple that it holds."""
    if issubclass(type(value), tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if issubclass(type(value), Tensor) else []


def _with_stand_ins(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    if not issubclass(type(value), tuple):
        return stand_ins.get(id(value), value)
    return getattr(value, "_make", type(value))([_with_stand_ins(part, stand_ins) for part in value])


def module_of(fn: object) -> Module | None:
    """Returns the module that `fn` is, or is a method of."""
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, Module) else None


def module_tensors(fn: object) -> dict[str, Tensor]:
    """Returns the parameters and then the buffers of `fn`'s module. A tied one appears under each name."""
    module = module_of(fn)
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for kind in range(2)
        for path, part in (() if module is None else module.named_modules())
        for name, tensor in tensor_stores(part)[kind].items()
        if isinstance(tensor, Tensor)
    }


def tensors_within(value: object, name: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in an argument, named as Python would reach it, such as `batch.features[0]`."""
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in outer and len(outer) < _DEEPEST:
        for step, part in _named_parts(value).items():
            yield from tensors_within(part, name + step, (*outer, id(value)))


def _named_parts(value: Any) -> dict[str, Any]:
    """Returns a container's items, or the attributes of a module, a record or an object of the user's."""
    if isinstance(value, dict | UserDict):
        return {f"[{key!r}]": value[key] for key in value}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return {f"[{at}]": part for at, part in enumerate(value)}
    package = str(type(value).__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if isinstance(value, Module):
        attributes = module_tensors(value)
    elif isinstance(value, tuple):
        attributes = dict(zip(value._fields, value, strict=False))  # type: ignore[attr-defined]
    elif package in LIBRARIES or (is_standard and not is_record):
        attributes = {}
    else:
        attributes = own_dict(value) | _filled_slots(value)
    return {f".{name}": part for name, part in attributes.items()}
