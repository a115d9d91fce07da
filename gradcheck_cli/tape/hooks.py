"""Hooks into the calls that no TorchFunctionMode sees. They must be in place before the user's imports."""

from __future__ import annotations

import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Function

import gradcheck_cli.tape
from gradcheck_cli.ops.reach import HoldsUsersCode
from gradcheck_cli.system.after_import import after_import
from gradcheck_cli.tape.entries import Kind
from gradcheck_cli.torch_internals import calls, graph
from gradcheck_cli.torch_internals.custom_ops import ExtensionFunction, surround_extensions

if TYPE_CHECKING:
    from gradcheck_cli.tape.recording import Tape


class _Thread(threading.local):
    tape: Tape | None = None  # the one that listens now
    is_uncompiled = False


thread = _Thread()


def paused() -> AbstractContextManager[None]:
    """Keeps our own work off the tape that listens, if any."""
    return thread.tape.paused() if thread.tape else nullcontext()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Has each compiled function run its original code."""
    before, thread.is_uncompiled = thread.is_uncompiled, True
    try:
        yield
    finally:
        thread.is_uncompiled = before


class Applied(HoldsUsersCode):
    """Torch's own `apply` of a Function, past any that the class has itself."""

    def __init__(self, function: type[Function]) -> None:
        self.__self__, self.__name__ = function, "apply"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return graph.apply_function(self.__self__, *args, **kwargs)


def _on_function(run: Any, function: type[Function], args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or thread.tape is None:
        return run(*args, **kwargs)
    kind = Kind.WRAPPER if graph.is_torchs_own(function) else Kind.CUSTOM
    return thread.tape.whole_call(run, Applied(function), function.__name__, kind, args, kwargs)


def _on_extension(run: Any, function: ExtensionFunction, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if thread.tape is None:
        return run(*args, **kwargs)
    name = f"{function.module.__name__}.{function.__name__}"
    return thread.tape.whole_call(run, function, name, Kind.CUSTOM, args, kwargs)


def _on_compiled(run: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if thread.is_uncompiled and original is not run:
        return original(*args, **kwargs)
    with graph.as_the_compiler_knows_it():
        if thread.tape is None:
            return run(*args, **kwargs)
        owner = getattr(original, "__self__", original)
        name = f"compiled {getattr(owner, '__name__', type(owner).__name__)}"
        return thread.tape.whole_call(run, run, name, Kind.COMPILED, args, kwargs, original)


def _on_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or thread.tape is None:
        return run(*args, **kwargs)
    return thread.tape.backward(run, args, kwargs)


def _on_sensitive(doing: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.tape:
        thread.tape.on_sensitive(doing)
    return original(*args, **kwargs)


def _hide_our_code() -> None:
    """A worker forked from here must still be able to compile an op, through the checks and a replay."""
    for package, traced in ((gradcheck_cli, ("checks", "tape")), (gradcheck_cli.tape, ("replay",))):
        for module in pkgutil.iter_modules(package.__path__):
            if module.name not in traced:
                graph.hide_from_compiler(f"{package.__name__}.{module.name}")


@functools.cache
def install() -> None:
    """They stay for good, and do nothing while no tape listens."""
    graph.surround_functions(_on_function)
    graph.surround_backward(_on_backward)
    for owner, name, doing in (
        (torch.cuda, "reset_peak_memory_stats", "measures the GPU's memory"),
        (torch.cuda, "set_sync_debug_mode", "forbids waiting for the GPU"),
        (torch.cuda.CUDAGraph, "capture_begin", "captures a CUDA graph"),
    ):
        graph.surround(owner, name, functools.partial(_on_sensitive, doing))
    surround_extensions(_on_extension)
    calls.surround_scripts(_on_compiled)
    after_import(calls.COMPILED_CALLS, lambda: calls.surround_compiled(_on_compiled))
    after_import(graph.TRACE_RULES, _hide_our_code)
