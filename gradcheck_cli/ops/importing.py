"""Imports what a spec names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradcheck_cli.isolation.protection import changing_each_file_once
from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.results.quoting import suggestion
from gradcheck_cli.spec.sources import OPERATORS, Symbol
from gradcheck_cli.system.launching import without_hiding_torch
from gradcheck_cli.torch_internals import registered_operators


def make_importable(folders: Iterable[Path]) -> None:
    sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
    # This process has its torch already, but those that it starts, such as Inductor's, inherit the path.
    sys.path[:] = without_hiding_torch(sys.path)


@changing_each_file_once()
def import_origin(symbol: Symbol) -> Any:
    """Imports and returns what holds the symbol: its file or module, or else all but its last name."""
    origin, path = symbol.origin, symbol.attribute.split(".")
    is_operator = symbol.attribute.startswith(OPERATORS)
    if origin is None:
        module = _import_module(path[0])
        return module if is_operator else _follow(module, path[0], path[1:-1])
    if isinstance(origin, str):
        return _import_module(origin)
    if origin.suffix != ".py" and is_operator:
        return torch.ops.load_library(str(origin))
    return _import_file(origin)


def import_symbol(symbol: Symbol) -> Any:
    owner, origin, path = import_origin(symbol), symbol.origin, symbol.attribute.split(".")
    if symbol.attribute.startswith(OPERATORS):
        return _operator(path[2:])
    if origin is None:
        return _follow(owner, path[-2], path[-1:]) if len(path) > 1 else owner
    return _follow(owner, origin.name if isinstance(origin, Path) else origin, path)


def _follow(owner: Any, described: str, path: list[str]) -> Any:
    """Returns the owner's attribute at this dotted path. Submodules are imported on the way."""
    for name in path:
        is_package = isinstance(owner, ModuleType) and hasattr(owner, "__path__")
        if hasattr(owner, name):
            owner = getattr(owner, name)
        elif is_package and importlib.util.find_spec(f"{owner.__name__}.{name}"):
            owner = importlib.import_module(f"{owner.__name__}.{name}")
        else:
            public = [known for known in dir(owner) if not known.startswith("__")]
            raise SetupError(f"{described} has no attribute {name!r}{suggestion(name, public)}")
        described = name
    return owner


def _operator(path: list[str]) -> Any:
    if len(path) < 2:
        raise SetupError("an operator is named torch.ops.namespace.name")
    namespace, name, *overload = path
    if not hasattr(getattr(torch.ops, namespace), name):
        registered = {known.partition(".")[0] for known in registered_operators()}
        siblings = sorted(
            known.partition("::")[2] for known in registered if known.startswith(f"{namespace}::")
        )
        advice = f"; name the file or module that registers it, as in file.py:torch.ops.{namespace}.{name}"
        hint = suggestion(name, siblings) if siblings else advice
        raise SetupError(f"no operator {namespace}::{name} is registered{hint}")
    return _follow(getattr(getattr(torch.ops, namespace), name), f"{namespace}::{name}", overload)


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        parent, _, missing = str(error.name).rpartition(".")
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        hint = suggestion(missing, (module.name for module in pkgutil.iter_modules(folders)))
        raise SetupError(f"no module {error.name!r} can be imported by {sys.executable}{hint}") from None


def _import_file(path: Path) -> ModuleType:
    """Imports a file. One inside a package is imported as part of it, so that its relative imports work."""
    if not path.is_file():
        raise SetupError(f"no file {path}")
    top = path.parent if path.name == "__init__.py" else path
    inner: list[str] = []
    while (top.parent / "__init__.py").is_file() and top.parent != top and "." not in top.stem:
        inner.insert(0, top.stem)
        top = top.parent
    make_importable([top.parent])
    if str(path.parent) not in sys.path:
        # Last, since a package's own modules may bear the names of libraries.
        sys.path.append(str(path.parent))
    name = _load(top / "__init__.py" if top.is_dir() else top, top.name.partition(".")[0])
    return importlib.import_module(".".join([name, *inner]))


def _load(file: Path, name: str) -> str:
    """Runs the file once, under its own name unless that means another module. Returns the name used."""
    if not name or _means_another(name, file):
        name = f"{name}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise SetupError(f"{file} is no Python module")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
    return name


def _means_another(name: str, file: Path) -> bool:
    """Whether importing this name would give some other module than the file."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    elif found := importlib.util.find_spec(name):
        origin = found.origin
    else:
        return False
    return origin is None or Path(origin).resolve() != file
