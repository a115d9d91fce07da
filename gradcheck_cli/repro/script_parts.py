"""Gets hold of the user's op."""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch

from gradcheck_cli.ops.modules import cast_if_module, copy_of_module
from gradcheck_cli.ops.signatures import is_function_class, without_keywords

HERE = Path(__file__).resolve().parent


def load_file(path: Path, name: str) -> None:
    """Imports a file that an import statement would not find under its own name."""
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def find(name: str) -> Any:
    """Returns what "module:attribute" names."""
    try:
        found = pkgutil.resolve_name(name)
    except AttributeError:  # it may lie in a submodule that nothing has imported yet
        found = pkgutil.resolve_name(name.replace(":", "."))
    return found.apply if is_function_class(found) else found


def ready(target: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the op to call: a function as it is, a module as a copy in this dtype and on this device."""
    return cast_if_module(target() if isinstance(target, type) else copy_of_module(target), dtype, device)


def taking_keywords(op: Any) -> Any:
    """Returns the op in a form that takes keywords, which Function.apply does not."""

    def call(*args: Any, **kwargs: Any) -> Any:
        moved, left = without_keywords(op, args, kwargs)
        return op(*moved, **left)

    return call if is_function_class(getattr(op, "__self__", None)) else op
