"""Reads autograd's nodes, and runs the forward of torch's own again from what they saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.saved_tensors import is_safe_to_read, saved_by

_ROUTING = re.compile(
    r"(Add|Sub|Neg|Sum|Mean|Cat|Stack|Split(WithSizes)?|Unbind|Select|Slice|Clone|Alias|T|Transpose|Permute"
    r"|(Unsafe)?View|ReshapeAlias|Squeeze|Unsqueeze)Backward\d"
)
_UNSIGNED = 2**63  # a saved dimension of -1 reads as 2**64 - 1


def edges_of(node: Any) -> list[Any]:
    """Returns the node that gets each of this one's gradients, or None where none does."""
    return [following for following, _ in node.next_functions]


def is_routing(node: Any) -> bool:
    """Whether its backward only moves numbers, and so can make no NaN or infinity."""
    return bool(_ROUTING.fullmatch(type(node).__name__))


def readable_saved(node: Any) -> dict[str, Any] | None:
    """Returns what the node saved, or None if that is freed or reading it would run the script's hooks."""
    if not is_safe_to_read(node):
        return None
    with suppress(RuntimeError):
        if graph.is_built_in(node):
            return saved_by(node)
        return {f"saved tensor {at}": tensor for at, tensor in enumerate(getattr(node, "saved_tensors", ()))}
    return None


def _signed(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_signed(part) for part in value]
    return value - 2 * _UNSIGNED if type(value) is int and value >= _UNSIGNED else value


def forward_again(node: Any, saved: Mapping[str, Any], stand_in: Tensor | None = None) -> Any:
    """Returns the forward's result, or None if the node saved too little or the op draws random numbers.

    `stand_in` takes the place of each tensor argument that was not saved. By default it is all ones, which
    can show what another argument does, such as a divisor of 0.
    """
    tensors = tensors_in(dict(saved))
    if not graph.is_built_in(node) or not tensors:
        return None
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
    for overload, arguments in graph.forward_of(node):
        if torch.Tag.nondeterministic_seeded in overload.tags:
            continue
        given = {}
        for argument in arguments:
            value = _signed(saved.get(argument.name))
            if value is None and str(argument.type) == "Tensor":
                value = torch.ones_like(like) if stand_in is None else stand_in
            if value is not None or (argument.name in saved and not argument.has_default_value()):
                given[argument.name] = value
        with suppress(RuntimeError, TypeError, IndexError, ValueError):  # another overload made the node
            return overload(**given)
    return None
