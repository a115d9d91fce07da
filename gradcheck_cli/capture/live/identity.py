"""Tells checked functions apart without their lines, so that a baseline survives edits around them."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch

from gradcheck_cli.ops.signatures import is_function_class

_DEPTH = 5
_MOST_PARTS = 1000
_TYPED_DIGITS = 6  # a longer number was drawn or computed, or is an address, and differs in the next run


def identity_of(name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> str:
    """Returns the name with a digest of what the function is made of, and of the call's plain arguments.

    Tensors and the bodies of named functions are left out: a new seed or an edit makes no new op.
    """
    words = list(itertools.islice(_words([function, *arguments], _DEPTH), _MOST_PARTS))
    return f"{name} {hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"


def _words(values: Sequence[Any], depth: int) -> Iterator[str]:
    """Yields a stable word for each value and, down to `depth`, for each of its parts."""
    for value in values:
        if isinstance(value, str | bool | None | torch.dtype):
            yield repr(value)
        elif isinstance(value, int | float):
            is_typed = abs(value) < 10**_TYPED_DIGITS and float(f"{value:.{_TYPED_DIGITS}g}") == value
            yield f"{value:g}" if is_typed else "number"
        elif not isinstance(value, torch.Tensor):
            yield _name(value)
            yield from _words(_parts(value) if depth else (), depth - 1)


def _name(value: Any) -> str:
    if isinstance(value, type | FunctionType):
        return value.__qualname__
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__qualname__


def _parts(value: Any) -> list[Any]:
    """Returns the values that make this one differ from others of its name."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *sorted(value.keywords.items())]
    # From torch 2.14, a Function's `apply` is a built-in method.
    if isinstance(value, MethodType) or (
        isinstance(value, BuiltinMethodType) and is_function_class(value.__self__)
    ):
        return [value.__self__]
    if isinstance(value, torch.nn.Module):
        # The attributes of torch's own modules change with its releases.
        own = {} if type(value).__module__.startswith("torch.") else vars(value)
        return [*value.children(), *(part for key, part in own.items() if not key.startswith("_"))]
    if is_function_class(value):
        return [*_enclosed(value.forward), *_enclosed(value.backward)]
    if not isinstance(value, FunctionType) or str(value.__module__).startswith("torch."):
        return []
    code = value.__code__
    named = [value.__globals__.get(name) for name in code.co_names]
    if code.co_name != "<lambda>":
        return [*_enclosed(value), *filter(is_function_class, named)]
    literals = [literal for literal in code.co_consts if isinstance(literal, str | int | float)]
    return [*_enclosed(value), *code.co_names, *named, *literals, *(value.__defaults__ or ())]


def _enclosed(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is not yet assigned
            values.append(cell.cell_contents)
    return values
