"""Hooks into the calls that no TorchFunctionMode sees. They must be in place before the user's imports."""

from __future__ import annotations

import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

import gradcheck_cli.tape
from gradcheck_cli.system.after_import import after_import
from gradcheck_cli.tape.entries import Call, Kind
from gradcheck_cli.torch_internals import calls, graph
from gradcheck_cli.torch_internals.custom_ops import CustomOp, surround_custom_ops

if TYPE_CHECKING:
    from gradcheck_cli.tape.recording import Tape


class _TapeOfThread(threading.local):
    tape: Tape | None = None  # the one that listens now
    is_uncompiled = False


thread = _TapeOfThread()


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


def _on_custom_op(run: Any, op: CustomOp, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if thread.tape is None:
        return run(*args, **kwargs)
    kind = Kind.WRAPPER if op.function and graph.is_torchs_own(op.function) else Kind.CUSTOM
    return thread.tape.whole_call(run, Call(op.call, op.name, kind, op), args, kwargs)


def _on_compiled(run: Any, original: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if thread.is_uncompiled and original is not None:
        return original(*args, **kwargs)
    with graph.as_the_compiler_knows_it():
        if thread.tape is None:
            return run(*args, **kwargs)
        owner = run if original is None else getattr(original, "__self__", original)
        name = f"compiled {getattr(owner, '__name__', type(owner).__name__)}"
        return thread.tape.whole_call(run, Call(run, name, Kind.COMPILED, uncompiled=original), args, kwargs)


def _on_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes a call of autograd's engine, whose arguments are roots, cotangents, two flags and the inputs."""
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or (tape := thread.tape) is None:
        return run(*args, **kwargs)
    roots, cotangents, _, creates_graph, inputs = args[:5]
    engine, adds = functools.partial(run, *args, **kwargs), bool(kwargs.get("accumulate_grad"))
    with tape.paused():
        if all(isinstance(each, torch.Tensor) for each in (*roots, *cotangents, *inputs)):
            return tape.backward(engine, (roots, cotangents, inputs), adds=adds, creates_graph=creates_graph)
        return engine()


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
    surround_custom_ops(_on_custom_op)
    graph.surround_backward(_on_backward)
    for owner, name, doing in (
        (torch.cuda, "reset_peak_memory_stats", "measures the GPU's memory"),
        (torch.cuda, "set_sync_debug_mode", "forbids waiting for the GPU"),
        (torch.cuda.CUDAGraph, "capture_begin", "captures a CUDA graph"),
    ):
        graph.surround(owner, name, functools.partial(_on_sensitive, doing))
    calls.surround_scripts(_on_compiled)
    after_import(calls.COMPILED_CALLS, lambda: calls.surround_compiled(_on_compiled))
    after_import(graph.TRACE_RULES, _hide_our_code)
