"""Finds what a function reaches beside its arguments, and puts other tensors in those places."""

from __future__ import annotations

import functools
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.holders import FRAMEWORKS, Attributes
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.torch_internals import is_operator, is_operator_namespace, tensor_stores

Put = Callable[[Any], None]

_MOST_OBJECTS = 200_000
_MODULE_DEPTH = 3  # dots followed from a module; modules that import each other would never end
_PLAIN = (str, bytes, int, float, complex, type(None))
_NATIVE_BASES = {"ctypes.CDLL", "_ctypes.CFuncPtr", "pybind11_builtins.pybind11_object", "_cffi_backend.Lib"}
_STANDARD_FILES = (sysconfig.get_path("stdlib"), "<frozen ")
LIBRARIES = {*FRAMEWORKS, "numba", "gradcheck_cli"}


class HoldsUsersCode:
    """Marks a class of our own through which an op reaches the user's code and tensors."""


@dataclass(frozen=True)
class Binding:
    """A name in a module or a class. Calling it gives that name a value."""

    owner: ModuleType | type
    name: str

    def __call__(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


@dataclass(frozen=True)
class _Place:
    put: Put
    value: Any  # a tensor, or a tuple with tensors in it


class Reach:
    """All that the roots lead to through closures, named globals, attributes and containers."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.generators: list[torch.Generator] = []
        self.modules: list[torch.nn.Module] = []  # the nearest first
        self.is_native = False  # it leads to compiled code that is neither torch's nor Python's
        self.parameter_names: dict[int, str] = {}  # by id, as the outermost module knows each
        self.code: set[str] = set()  # names each function, class and library met
        self.kinds: set[type] = set()  # of the objects met
        self.names: set[str] = set()  # that their code looks up
        self.constants: list[Any] = []  # each number and string met
        self.bindings: dict[Binding, Any] = {}
        self.settings: list[tuple[Put, Any]] = []  # each plain value and tensor, with a way to put it back
        self._places: list[_Place] = []
        self._changed: list[_Place] = []
        seen: dict[int, Any] = {id(sys.modules): sys.modules}  # what else is imported says nothing of the op
        queue = deque(roots)
        while queue and len(seen) < _MOST_OBJECTS:
            holder = queue.popleft()
            if id(holder) in seen:
                continue
            seen[id(holder)] = holder
            self._note(holder)
            for value, put in _contents(holder):
                if put and _tensors_in(value):
                    self._places.append(_Place(put, value))
                if put and issubclass(type(value), (*_PLAIN, Tensor)) and not _is_special(put):
                    self.settings.append((put, value))
                if isinstance(put, Binding):
                    self.bindings[put] = value
                (self.constants if issubclass(type(value), _PLAIN) else queue).append(value)

    def _note(self, found: Any) -> None:
        """Files an object under what it is: a tensor, a module, a function and so on."""
        kind = type(found)
        self.kinds.add(kind)
        self.is_native = self.is_native or _is_native(found)
        if issubclass(kind, torch.nn.Module):
            self.modules.append(found)
            for name, parameter in found.named_parameters():
                self.parameter_names.setdefault(id(parameter), name)
        if issubclass(kind, Tensor):
            self.tensors[id(found)] = found
        elif kind is torch.Generator:
            self.generators.append(found)
        elif kind is FunctionType:
            self.code.add(f"{found.__code__.co_filename}:{found.__code__.co_firstlineno}:{found.__name__}")
            self.names.update(() if _is_library(found) else names_in(found.__code__))
        elif is_operator(found):
            self.code.add(str(found))
            self.names.update(["ops", *str(found).split(".")])
        elif is_operator_namespace(found):
            self.names.update(["ops", found.name])
        elif issubclass(kind, ModuleType):  # a lazy one makes its imports when it is asked for anything
            self.code.add(f".{_attributes(found).get('__name__')}")
        elif issubclass(kind, type | BuiltinFunctionType):
            self.code.add(f"{getattr(found, '__module__', '')}.{getattr(found, '__name__', '')}")
        elif callable(found):
            self.code.add(f"{kind.__qualname__}:{_attributes(found).get('__name__')}")

    def computed_from(self, sources: Iterable[Tensor]) -> list[Tensor]:
        """Returns the reached tensors whose history leads to one of `sources`."""
        sources = list(sources)
        return [
            tensor
            for tensor in self.tensors.values()
            if tensor.grad_fn and leads_to([tensor], sources) is not None
        ]

    def substitution(self, originals: Iterable[Tensor]) -> Callable[[Mapping[int, Tensor]], None] | None:
        """Returns a function that swaps these tensors wherever they are held, or None if nowhere.

        It takes their stand-ins, keyed by the id of each original.
        """
        wanted = set(map(id, originals))
        places = [place for place in self._places if wanted.intersection(map(id, _tensors_in(place.value)))]

        def substitute(stand_ins: Mapping[int, Tensor]) -> None:
            self.restore()
            self._changed = places
            for place in places:
                place.put(_with_stand_ins(place.value, stand_ins))

        return substitute if places else None

    def restore(self) -> None:
        for place in self._changed:
            place.put(place.value)
        self._changed = []


def leads_to(tensors: Iterable[Tensor], targets: Iterable[Tensor]) -> Tensor | None:
    """Returns one of `targets` that autograd would reach from `tensors`, if any."""
    return next(all_led_to(tensors, targets), None)


def all_led_to(tensors: Iterable[Tensor], targets: Iterable[Tensor]) -> Iterator[Tensor]:
    """Returns each of `targets` that autograd would reach from `tensors`."""
    nodes: set[Any] = set(graph_nodes(list(tensors)))
    leaves = {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}
    return (target for target in targets if id(target) in leaves or target.grad_fn in nodes)


def names_in(code: CodeType) -> set[str]:
    """Returns the global and attribute names that the code and its inner functions look up."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _tensors_in(value: Any) -> list[Tensor]:
    if issubclass(type(value), tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if issubclass(type(value), Tensor) else []


def _with_stand_ins(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    if not issubclass(type(value), tuple):
        return stand_ins.get(id(value), value)
    return getattr(value, "_make", type(value))([_with_stand_ins(part, stand_ins) for part in value])


def _is_special(put: Put) -> bool:
    return isinstance(put, Binding) and put.name.startswith("__")


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in LIBRARIES


def _is_standard(function: FunctionType) -> bool:
    """Whether it is Python's own. Its globals hold registries that lead to everything that is loaded."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names and function.__code__.co_filename.startswith(_STANDARD_FILES)


def _is_native(found: Any) -> bool:
    """Whether this is compiled code that is neither torch's nor Python's."""
    if is_operator(found):
        return not str(found).startswith("aten.")
    if type(found) is BuiltinFunctionType:
        package = (found.__module__ or "builtins").partition(".")[0]
        return package not in LIBRARIES and package not in sys.stdlib_module_names
    bases = {f"{base.__module__}.{base.__name__}" for base in type(found).__mro__}
    if "numba.core.dispatcher.Dispatcher" in bases:
        return True
    return not _is_library(type(found)) and not bases.isdisjoint(_NATIVE_BASES)


def _attributes(holder: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _items(store: Any, keys: Iterable[Any]) -> Iterator[tuple[Any, Put | None]]:
    return ((store[key], functools.partial(operator.setitem, store, key)) for key in list(keys))


def _contents(holder: Any) -> Iterator[tuple[Any, Put | None]]:
    """Yields each value in `holder`, with a way to replace it if any. Runs none of the user's code."""
    kind = type(holder)
    if issubclass(kind, dict) and kind.__getitem__ is dict.__getitem__:
        yield from _items(holder, dict.keys(holder))
    elif kind is list:
        yield from _items(holder, range(len(holder)))
    elif issubclass(kind, tuple):
        yield from ((part, None) for part in holder)
    elif kind is FunctionType:
        yield from _function_contents(holder)
    elif issubclass(kind, MethodType | BuiltinFunctionType | staticmethod | classmethod):
        yield from ((getattr(holder, name, None), None) for name in ("__self__", "__func__"))
    elif issubclass(kind, functools.partial):
        yield (
            holder.args,
            lambda args: holder.__setstate__((holder.func, args, holder.keywords, vars(holder))),
        )
        yield from ((holder.func, None), (holder.keywords, None))
    elif issubclass(kind, type):
        if not _is_library(holder):
            yield from ((base, None) for base in holder.__bases__)
            for name, value in list(vars(holder).items()):
                yield value, Binding(holder, name)
    elif issubclass(kind, torch.nn.Module | HoldsUsersCode) or not (
        _is_library(kind) or issubclass(kind, Tensor | ModuleType)
    ):
        yield from ((kind, None), (_attributes(holder), None))
        yield from _items(Attributes(holder), Attributes(holder).slots())
        if issubclass(kind, torch.jit.ScriptModule):  # which keeps these on the C++ side
            yield from ((child, None) for child in holder.children())
            for store in tensor_stores(holder):
                yield from _items(store, store.keys())


def _function_contents(function: FunctionType) -> Iterator[tuple[Any, Put | None]]:
    names = sorted(names_in(function.__code__))
    for cell in function.__closure__ or ():
        try:
            value = cell.cell_contents
        except ValueError:
            continue  # not assigned yet
        yield value, functools.partial(setattr, cell, "cell_contents")
        yield from _module_contents(value, names)
    yield function.__defaults__, functools.partial(setattr, function, "__defaults__")
    yield function.__kwdefaults__, None
    if _is_library(function) or _is_standard(function):
        return
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    for name in filter(scope.__contains__, names):
        if home is not None and _attributes(home) is scope:
            yield scope[name], Binding(home, name)
        else:
            yield from _items(scope, [name])
        yield from _module_contents(scope[name], names)


def _module_contents(
    module: Any, names: list[str], depth: int = _MODULE_DEPTH
) -> Iterator[tuple[Any, Put | None]]:
    """Yields what code with these names may read from a module, as in `package.module.attribute`."""
    if depth and issubclass(type(module), ModuleType):
        attributes = _attributes(module)
        for name in filter(attributes.__contains__, names):
            yield attributes[name], Binding(module, name)
            yield from _module_contents(attributes[name], names, depth - 1)
