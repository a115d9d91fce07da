"""Puts a stand-in before each function of a C++ extension, since torch sees no call of those."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from gradcheck_cli.torch_internals.graph import Around, Undo, surround

_MAKES_NODES = b"CppNode"  # in the name of the class that torch::autograd::Function instantiates


class ExtensionFunction:
    """Calls the function through `around`. In a worker it is the function itself."""

    def __init__(self, module: ModuleType, name: str, around: Around) -> None:
        self.module, self.__name__, self._around = module, name, around
        self.__wrapped__: Callable[..., Any] = getattr(module, name)
        self.__doc__ = self.__wrapped__.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, self.__name__)


def _makes_nodes(module: ModuleType) -> bool:
    if module.__name__.partition(".")[0] in ("torch", "numpy"):
        return False
    with (
        Path(str(module.__file__)).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code,
    ):
        # The libraries that it needs are named near its start.
        return code.find(b"libc10", 0, 2**24) >= 0 and code.find(_MAKES_NODES) >= 0


def surround_extensions(around: Around) -> Undo:
    """Sends the calls of each extension that loads from now on, and has custom nodes, through `around`."""

    def loading(original: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if getattr(module, "__file__", None) and _makes_nodes(module):
            for name, value in list(vars(module).items()):
                if type(value) is BuiltinFunctionType:
                    setattr(module, name, ExtensionFunction(module, name, around))

    return surround(ExtensionFileLoader, "exec_module", loading)
