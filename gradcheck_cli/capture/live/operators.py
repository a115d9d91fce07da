"""Brings the operators under `torch.ops` to a worker. They are registered, so a pickle can only name them."""

from __future__ import annotations

import gc
import importlib
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradcheck_cli.capture.live.native import is_loose_extension
from gradcheck_cli.ops.errors import SetupError
from gradcheck_cli.torch_internals import (
    is_operator,
    is_operator_namespace,
    kernel_table,
    registered_operators,
)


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
        for library in self.libraries if self._missing() else ():
            torch.ops.load_library(library)
        for module in self.modules:
            if self._missing():
                importlib.import_module(module)
        if missing := self._missing():
            raise SetupError(f"no import registers {missing[0]} as the caller has it")
