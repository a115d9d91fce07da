"""One way into each call of a custom op: an autograd.Function, an operator, or a C++ extension's function."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import Function

from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.graph import Around, Undo, surround

_MAKES_NODES = b"CppNode"  # in the name of the class that torch::autograd::Function instantiates


@dataclass(frozen=True)
class CustomOp:
    """Something whose call may make a custom node."""

    key: str  # the same in every process
    name: str
    call: Callable[..., Any]  # can be pickled
    function: type[Function] | None = None
    backward: Any = None  # if it is written in Python

    @classmethod
    def of(cls, target: Any) -> CustomOp:
        """Takes a Function's class, an extension's function or an operator."""
        if isinstance(target, type):
            return cls._of_function(target)
        if isinstance(target, ExtensionFunction):
            name = f"{target.module.__name__}.{target.__name__}"
            return cls(name, name, target)
        name = graph.operator_name(target)
        return cls(name, name, target, backward=graph.registered_backward(target))

    @classmethod
    def _of_function(cls, function: type[Function]) -> CustomOp:
        key, call = f"{function.__module__}.{function.__qualname__}", graph.apply_function
        backward = function.vjp if function.backward is Function.backward else function.backward
        return cls(key, function.__name__, functools.partial(call, function), function, backward)

    @property
    def declared(self) -> Any:
        """The callable from which the names of its arguments can be read."""
        return vars(Function)["apply"].__get__(None, self.function) if self.function else self.call


def surround_custom_ops(around: Around) -> Undo:
    """Sends each call through `around`, which gets what makes it, the CustomOp, the args and the kwargs."""

    def call(run: Any, target: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        return around(run, CustomOp.of(target), args, kwargs)

    ways_in = (graph.surround_functions, graph.surround_operators, surround_extensions)
    return graph.together([each(call) for each in ways_in])


class ExtensionFunction:
    """Stands before a function, since torch sees no call of those. In a worker it is the function itself."""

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
                if type(value) in (BuiltinFunctionType, ExtensionFunction):
                    setattr(module, name, ExtensionFunction(module, name, around))

    return surround(ExtensionFileLoader, "exec_module", loading)
