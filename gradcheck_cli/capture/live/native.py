"""Pickles ctypes libraries and extension modules as the files that they were loaded from."""

from __future__ import annotations

import ctypes
import importlib.util
import operator
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any

_PROTOTYPE = ("argtypes", "restype", "errcheck")
_Function: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]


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
