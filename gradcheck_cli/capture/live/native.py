"""What a plain pickle cannot carry: ctypes libraries, extension modules, operators and native handles."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.torch_internals import (
    is_operator,
    is_operator_namespace,
    kernel_table,
    registered_operators,
)

_PROTOTYPE = ("argtypes", "restype", "errcheck")
_Function: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
# Where a 64-bit process has its mappings. The heap of a Python that is not position-independent lies lower.
_HIGH = range(2**44, 2**48)
_LOWEST = 2**16  # Linux maps nothing below this
_ALIGNMENT = 8  # of any struct with a pointer in it
# Constants are often multiples of these, and under one in 500 addresses is.
_ROUND = (10_000, 2**16)


def reduce_native(value: Any) -> Any:
    """Returns a `__reduce__` value for a ctypes object or a loose extension, or NotImplemented."""
    kind = type(value)
    if issubclass(kind, ctypes.CDLL):
        path = value._name and os.fspath(value._name)
        # A bare name is for the loader to search for.
        path = str(Path(path).absolute()) if path and os.sep in path else path
        functions = {name: _prototype(own) for name, own in vars(value).items() if isinstance(own, _Function)}
        return _load_library, (kind, path, functions)
    if issubclass(kind, _Function) and isinstance(library := (value._objects or {}).get("0"), ctypes.CDLL):
        return _find_function, (library, value.__name__, _prototype(value))
    if issubclass(kind, type) and issubclass(value, ctypes._Pointer) and hasattr(value, "_type_"):
        return ctypes.POINTER, (value._type_,)
    if issubclass(kind, type) and issubclass(value, ctypes.Array) and hasattr(value, "_length_"):
        return operator.mul, (value._type_, value._length_)
    if is_loose_extension(value):
        return _load_extension, (value.__name__, value.__file__)
    return NotImplemented


def is_loose_extension(value: Any) -> bool:
    """Whether this is a compiled module that no import would find, as from `cpp_extension.load`."""
    if type(value) is not ModuleType or sys.modules.get(vars(value).get("__name__", "")) is value:
        return False
    return str(vars(value).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))


def _prototype(function: Any) -> dict[str, Any]:
    """Returns the argument and result types that were set on a ctypes function."""
    values = {name: getattr(function, name) for name in _PROTOTYPE}
    return {name: value for name, value in values.items() if value is not None or name == "restype"}


def _with_prototype(function: Any, prototype: dict[str, Any]) -> Any:
    for name, value in prototype.items():
        setattr(function, name, value)
    return function


def _load_library(kind: type[ctypes.CDLL], path: str | None, functions: dict[str, dict[str, Any]]) -> Any:
    library = kind(path)
    for name, prototype in functions.items():
        _with_prototype(getattr(library, name), prototype)
    return library


def _find_function(library: ctypes.CDLL, name: str, prototype: dict[str, Any]) -> Any:
    return _with_prototype(library[name], prototype)


def _load_extension(name: str, file: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def reduce_operator(value: Any) -> Any:
    """Returns a `__reduce__` value for something under `torch.ops`, or NotImplemented."""
    if value is torch.ops:
        return getattr, (torch, "ops")
    if is_operator_namespace(value):
        return getattr, (torch.ops, value.name)
    if is_operator(value):
        return operator.attrgetter(str(value)), (torch.ops,)
    return NotImplemented


@dataclass(frozen=True)
class Operators:
    """The registered operators that a call uses, and where a worker may get them.

    An operator that lacks its autograd kernel still runs, so the worker must have every kernel.
    """

    kernels: dict[str, str]  # the dispatcher's table for each operator
    libraries: list[str]
    modules: list[str]  # whose import may register them

    @classmethod
    def named_in(cls, names: set[str], own_modules: Iterable[str]) -> Operators:
        """Returns the operators whose namespace and name are both among the names in a function's code."""
        kernels = {}
        for name in registered_operators() if "ops" in names else ():
            namespace, _, overload = name.partition("::")
            if namespace != "aten" and {namespace, overload.partition(".")[0]} <= names:
                kernels[name] = kernel_table(name)
        packages = {name.partition("::")[0] for name in kernels} & sys.modules.keys()
        loose = [found.__file__ for found in gc.get_objects() if is_loose_extension(found)] if kernels else []
        return cls(kernels, [*sorted(torch.ops.loaded_libraries), *loose], [*packages, *own_modules])

    def _missing(self) -> list[str]:
        return [name for name, table in self.kernels.items() if kernel_table(name) != table]

    def register(self) -> None:
        """Loads libraries and imports modules until each operator is as the caller has it."""
        for library in self.libraries if self._missing() else ():
            torch.ops.load_library(library)
        for module in self.modules:
            if self._missing():
                importlib.import_module(module)
        if missing := self._missing():
            raise SetupError(f"no import registers {missing[0]} as the caller has it")


class Addresses:
    """The integers that may be addresses, which mean nothing in another process."""

    def __contains__(self, number: int) -> bool:
        if number in _HIGH:
            return True
        if number < _LOWEST or number % _ALIGNMENT or any(number % unit == 0 for unit in _ROUND):
            return False
        return any(number in mapping for mapping in self._low_mappings)

    @functools.cached_property
    def _low_mappings(self) -> list[range]:
        return [mapping for mapping in writable_mappings() if mapping.start < _HIGH.start]


def writable_mappings() -> list[range]:
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span, mode, *_ in rows if b"w" in mode]
