"""Finds what a function reaches beside its arguments: tensors, modules, settings and code."""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.holders import (
    LIBRARIES,
    PLAIN,
    Holders,
    Part,
    attributes_of,
    is_from_library,
    items_of,
    own_dict,
)
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.torch_internals import is_operator, is_operator_namespace

_MODULE_DEPTH = 3  # dots followed from a module; modules that import each other would never end
_NATIVE_BASES = {"ctypes.CDLL", "_ctypes.CFuncPtr", "pybind11_builtins.pybind11_object", "_cffi_backend.Lib"}
_STANDARD_FOLDER = sysconfig.get_path("stdlib")


class HoldsUsersCode:
    """Marks a class of our own through which an op reaches the user's code and tensors."""


@dataclass(frozen=True)
class Binding:
    """A name in a module or a class. Calling it gives that name a value."""

    owner: ModuleType | type
    name: str

    def __call__(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


class Reach(Holders):
    """All that the roots lead to, through code as well as data: closures, classes and named globals."""

    def _keep(self, objects: list[Any], parts: list[Part]) -> None:
        super()._keep(objects, parts)
        self.kinds = set(map(type, objects))
        self.generators = [each for each in objects if type(each) is torch.Generator]
        self.modules = [each for each in objects if issubclass(type(each), torch.nn.Module)]  # nearest first
        self.is_native = any(map(_is_native, objects))
        self.code = set(filter(None, map(_name_of_code, objects)))
        self.names = {name for each in objects for name in _names_used_by(each)}
        self.constants = [value for value, _ in parts if issubclass(type(value), PLAIN)]
        self.bindings = {put: value for value, put in parts if isinstance(put, Binding)}
        # Each plain value and tensor, with a way to put it back.
        self.settings = [
            (put, value)
            for value, put in parts
            if put and issubclass(type(value), (*PLAIN, Tensor))
            if not (isinstance(put, Binding) and put.name.startswith("__"))
        ]
        self.parameter_names: dict[int, str] = {}  # by id, as the outermost module knows each
        for module in self.modules:
            for name, parameter in module.named_parameters():
                self.parameter_names.setdefault(id(parameter), name)

    def computed_from(self, sources: Iterable[Tensor]) -> list[Tensor]:
        """Returns the reached tensors whose history leads to one of `sources`."""
        sources = list(sources)
        return [tensor for tensor in self.tensors.values() if tensor.grad_fn and led_to([tensor], sources)]

    def _parts_of(self, holder: Any) -> Iterator[Part]:
        kind = type(holder)
        if kind is FunctionType:
            yield from _parts_of_function(holder)
        elif issubclass(kind, MethodType | BuiltinFunctionType | staticmethod | classmethod):
            yield from ((getattr(holder, name, None), None) for name in ("__self__", "__func__"))
        elif issubclass(kind, functools.partial):
            function, keywords = holder.func, holder.keywords
            yield holder.args, lambda args: holder.__setstate__((function, args, keywords, vars(holder)))
            yield from ((function, None), (keywords, None))
        elif issubclass(kind, type):
            if not is_from_library(holder):
                yield from ((base, None) for base in holder.__bases__)
                yield from ((value, Binding(holder, name)) for name, value in list(vars(holder).items()))
        elif issubclass(kind, HoldsUsersCode):
            yield from attributes_of(holder)
        else:
            yield from super()._parts_of(holder)


def led_to(tensors: Iterable[Tensor], targets: Iterable[Tensor]) -> list[Tensor]:
    """Returns each of `targets` that autograd would reach from `tensors`."""
    nodes: set[Any] = set(graph_nodes(list(tensors)))
    leaves = {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}
    return [target for target in targets if id(target) in leaves or target.grad_fn in nodes]


def _name_of_code(found: Any) -> str | None:
    """Returns a name for a function, a class or a library, and None for any other object."""
    kind = type(found)
    if kind is FunctionType:
        return f"{found.__code__.co_filename}:{found.__code__.co_firstlineno}:{found.__name__}"
    if is_operator(found):
        return str(found)
    if issubclass(kind, type | BuiltinFunctionType):
        return f"{getattr(found, '__module__', '')}.{getattr(found, '__name__', '')}"
    if issubclass(kind, ModuleType) or callable(found):  # a lazy module imports when asked for anything
        return f"{kind.__qualname__}:{own_dict(found).get('__name__')}"
    return None


def _names_used_by(found: Any) -> Iterable[str]:
    """Returns the names that a function looks up, or those by which `torch.ops` leads to an operator."""
    if type(found) is FunctionType and not is_from_library(found):
        return _names_in(found.__code__)
    if is_operator(found):
        return ["ops", *str(found).split(".")]
    return ["ops", found.name] if is_operator_namespace(found) else []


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
    return not is_from_library(type(found)) and not bases.isdisjoint(_NATIVE_BASES)


def _names_in(code: CodeType) -> set[str]:
    """Returns the global and attribute names that the code and its inner functions look up."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _is_standard(scope: dict[str, Any]) -> bool:
    """Whether these are a standard module's globals. Its registries lead to everything that is loaded."""
    package, file = str(scope.get("__name__")).partition(".")[0], scope.get("__file__")
    return package in sys.stdlib_module_names and (not file or str(file).startswith(_STANDARD_FOLDER))


def _parts_of_function(function: FunctionType) -> Iterator[Part]:
    """Yields a function's closure, its defaults, and the globals that its code names."""
    names = sorted(_names_in(function.__code__))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not yet assigned
            yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
            yield from _parts_of_module(cell.cell_contents, names)
    yield function.__defaults__, functools.partial(setattr, function, "__defaults__")
    yield function.__kwdefaults__, None
    if is_from_library(function) or _is_standard(function.__globals__):
        return
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    for name in filter(scope.__contains__, names):
        if home is not None and own_dict(home) is scope:
            yield scope[name], Binding(home, name)
        else:
            yield from items_of(scope, [(name, scope[name])])
        yield from _parts_of_module(scope[name], names)


def _parts_of_module(module: Any, names: list[str], depth: int = _MODULE_DEPTH) -> Iterator[Part]:
    """Yields what code with these names may read from a module, as in `package.module.attribute`."""
    if depth and issubclass(type(module), ModuleType):
        attributes = own_dict(module)
        for name in filter(attributes.__contains__, names):
            if type(attributes[name]) in (dict, list) and _is_standard(attributes):
                continue
            yield attributes[name], Binding(module, name)
            yield from _parts_of_module(attributes[name], names, depth - 1)
