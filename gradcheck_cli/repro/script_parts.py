"""Calls any op as the checks do, where plain source will not do. It is copied into scripts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.flatten import flatten_call
from gradcheck_cli.ops.modules import cast_if_module, copy_of_module, initialize_lazy_modules
from gradcheck_cli.ops.signatures import is_function_class

Call = tuple[Sequence[Any], dict[str, Any]]


def flattened(
    target: Any,
    plain: Any,
    arguments: Call,
    constructor: Callable[[], Call] | None,
    names: Sequence[str] | None,
    dtype: torch.dtype,
    device: str,
) -> FlatOp:
    """Returns the op and its reference as functions of every tensor in the call, a module's own included."""

    def built(found: Any, constructor: Callable[[], Call] | None) -> Any:
        if is_function_class(found):
            return found.apply
        args, kwargs = constructor() if constructor else ((), {})
        made = found(*args, **kwargs) if constructor or isinstance(found, type) else copy_of_module(found)
        return cast_if_module(made, dtype, torch.device(device))

    op = built(target, constructor)
    reference = None if plain is None else built(plain, constructor if isinstance(plain, type) else None)
    for function in (op, reference):
        initialize_lazy_modules(function, *arguments)
    return flatten_call(op, *arguments, names=names, reference=reference)
