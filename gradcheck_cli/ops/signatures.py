"""What an op calls its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch.autograd import Function

from gradcheck_cli.torch_internals import schema_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_function_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Function)


def applied(op: Any) -> Any:
    """Returns the `apply` of an autograd.Function, and any other op as it is."""
    return op.apply if is_function_class(op) else op


def is_function_apply(value: Any) -> bool:
    """Whether this is a Function's own `apply`. Not so for `super().apply`, whose name leads elsewhere."""
    owner: Any = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else None
    if not is_function_class(owner) or owner.apply != value:
        return False
    return next(base for base in owner.__mro__ if "apply" in vars(base)) is Function


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    """Returns the names of the first `count` arguments, with "input 2" and so on where it has none."""
    if schema := schema_of(fn):
        names = [argument.name for argument in schema.arguments if not argument.kwarg_only]
    else:
        names = [parameter.name for parameter in _parameters(fn) if parameter.kind in _POSITIONAL]
    return names[:count] + [f"input {position}" for position in range(len(names), count)]


def without_keywords(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns the arguments, with keywords moved into position for `Function.apply`, which takes none."""
    if not kwargs or not is_function_class(getattr(fn, "__self__", None)):
        return args, kwargs
    moved, left = list(args), dict(kwargs)
    for parameter in _parameters(fn)[len(args) :]:
        if not left or parameter.kind not in _POSITIONAL:
            break
        value = left.pop(parameter.name, parameter.default)
        if value is parameter.empty:
            return args, kwargs
        moved.append(value)
    return moved, left


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters as a caller sees them: for a Function or a module, those of its forward."""
    owner: Any = getattr(fn, "__self__", None)
    takes_context = False
    if is_function_class(owner) and fn.__name__ == "apply":
        fn, takes_context = owner.forward, owner.setup_context is Function.setup_context
    elif isinstance(fn, torch.nn.Module):
        fn = fn.forward
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # most built-in functions have no signature
        return []
    return parameters[1:] if takes_context else parameters
