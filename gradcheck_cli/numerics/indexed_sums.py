"""Keeps torch's sums over repeated indices in float32, where torch keeps them in the tensor's own dtype.

The backward of `table[index]` is such a sum. In bfloat16 it stops growing at 256 equal terms.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradcheck_cli.torch_internals import (
    intercepting_operators,
    is_overload,
    python_backward,
    run_operator,
    running_node,
    schema_of,
)

Result = TypeVar("Result")

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_SUMS = {
    *("index_add", "index_put", "index_put_impl", "put", "scatter_add", "scatter_reduce"),
    *("embedding_bag_backward", "embedding_dense_backward"),
}


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in SIXTEEN_BITS


def _is_in_custom_function() -> bool:
    """Whether a forward or a backward that someone wrote is running, as against autograd's own."""
    node = running_node()
    return not torch.is_grad_enabled() if node is None else python_backward(node) is not None


def with_float32_sums(call: Callable[[], Result], *, custom_too: bool) -> tuple[Result, bool]:
    """Returns the call's result, and whether it made any such sum.

    Without `custom_too`, the sums inside a custom Function stay as their author wrote them.
    """
    made = False

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        nonlocal made
        is_sum = (
            is_overload(func)
            and func.namespace == "aten"
            and func.overloadpacket.__name__.strip("_") in _SUMS
        )
        if (
            not (is_sum and _is_narrow(args[0]))
            or "out" in kwargs
            or (_is_in_custom_function() and not custom_too)
        ):
            return run_operator(func, args, kwargs)
        made = True
        total = run_operator(func, [each.float() if _is_narrow(each) else each for each in args], kwargs)
        return args[0].copy_(total) if schema_of(func).is_mutable else total.to(args[0].dtype)

    with intercepting_operators(handle):
        return call(), made
