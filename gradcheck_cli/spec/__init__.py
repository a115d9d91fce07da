"""Reads spec files into validated plans, without importing torch or running the code that they name."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gradcheck_cli.spec.problems import SpecError

if TYPE_CHECKING:
    from gradcheck_cli.spec.overrides import Overrides
    from gradcheck_cli.spec.reader import load_specs

__all__ = ["Overrides", "SpecError", "load_specs"]

_HOMES = {"Overrides": ".overrides", "load_specs": ".reader"}


def __getattr__(name: str) -> Any:
    # On first use, since workers import this package too and have no need of pydantic.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
