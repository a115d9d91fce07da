"""Finds the parameters that a call reaches beside its arguments, and their names."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import FunctionType, MethodType

from torch import Tensor
from torch.nn import Module, Parameter

from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.tape.entries import Call, Kind
from gradcheck_cli.torch_internals.graph import MODULE_CALL, is_leaf, nodes_between


def hidden_leaves(call: Call, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Returns the leaves that get a gradient through the call, and are none of its arguments."""
    if not any(result.requires_grad for result in results):
        return []
    if call.kind is Kind.COMPILED:
        found = [node.variable for node in nodes_between(results, given) if is_leaf(node)]
    else:  # its backward may run a module again, as a reversible layer's does, so the graph shows nothing
        holders = [each for each in call.args if isinstance(each, Module | FunctionType | MethodType)]
        found = list(Reach(*holders).tensors.values())
    arguments = set(map(id, given))
    return [leaf for leaf in found if leaf.requires_grad and leaf.is_leaf and id(leaf) not in arguments]


def name_in_module(tensor: Tensor) -> str | None:
    """Returns a parameter's name in the outermost module that is being called and has it."""
    if not isinstance(tensor, Parameter):
        return None
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if frame.f_code.co_name == MODULE_CALL and isinstance(module := frame.f_locals.get("self"), Module):
            for name, parameter in module.named_parameters():
                if parameter is tensor:
                    return name
    return None
