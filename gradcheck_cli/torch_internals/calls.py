"""What a tape needs of torch's private side: a way into each torch function and each compiled call."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcheck_cli.torch_internals import internal, private
from gradcheck_cli.torch_internals.graph import Around, surround

COMPILED_CALLS = "torch._dynamo.eval_frame"


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Takes the mode off this thread's stack. Returns how many lay above it, if it was on."""
    pop, push = (
        internal("torch._C:_pop_torch_function_stack"),
        internal("torch._C:_push_on_torch_function_stack"),
    )
    stack = [pop() for _ in range(internal("torch._C:_len_torch_function_stack")())]
    for other in reversed(stack):
        if other is not mode:
            push(other)
    return next((depth for depth, each in enumerate(stack) if each is mode), None)


def insert_mode(mode: TorchFunctionMode, depth: int = 0) -> None:
    pop, push = (
        internal("torch._C:_pop_torch_function_stack"),
        internal("torch._C:_push_on_torch_function_stack"),
    )
    above = [pop() for _ in range(min(depth, internal("torch._C:_len_torch_function_stack")()))]
    for each in (mode, *reversed(above)):
        push(each)


def is_only_mode(mode: TorchFunctionMode) -> bool:
    count = internal("torch._C:_len_torch_function_stack")()
    return count == 1 and internal("torch._C:_get_function_stack_at")(0) is mode


def is_transforming() -> bool:
    """Whether a torch.func transform is running, whose tensors are not the program's own."""
    return bool(internal("torch._C:_are_functorch_transforms_active")())


def is_any_autocast_on() -> bool:
    return bool(internal("torch._C:_is_any_autocast_enabled")())


def base_of(tensor: Tensor) -> Tensor | None:
    """Returns the tensor of which this is a view."""
    base: Tensor | None = tensor._base
    return base


def surround_compiled(around: Around) -> None:
    """Sends each call of what is compiled from now on through `around`. Needs COMPILED_CALLS imported.

    It gets the compiled function, the original one, the args and the kwargs.
    """

    def compiling(original: Any, context: Any, target: Any) -> Any:
        compiled = original(context, target)
        if type(compiled) is not FunctionType or not isinstance(
            context, internal(f"{COMPILED_CALLS}:OptimizeContext")
        ):
            return compiled  # a module's forward comes by here on its own

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_compiling():
                return target(*args, **kwargs)
            return around(compiled, private(compiled, "_torchdynamo_orig_callable"), args, kwargs)

        vars(call)["_torchdynamo_wrapper_id"] = id(call)  # so that compiling it again finds the original
        return call

    surround(internal(f"{COMPILED_CALLS}:_TorchDynamoContext"), "__call__", compiling)


def surround_scripts(around: Around) -> None:
    """The same for TorchScript, with None for the original."""

    def call(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(functools.partial(original, script), None, args, kwargs)

    for name in ("ScriptFunction", "ScriptMethod"):
        surround(internal(f"torch._C:{name}"), "__call__", call)
