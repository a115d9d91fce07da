"""Finds the node of autograd's graph at which an error arises.

A right node passes on what it gets: its gradients times the changes of its inputs add up to its
cotangents times the changes of its outputs. What each node adds to that sum is its part of the error.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradcheck_cli.checks.derivative.data import FaultyNode
from gradcheck_cli.numerics.line import PRECISE_STEP
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import as_real, largest, random_signed
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.system.frames import user_frame, user_frame_in_traceback
from gradcheck_cli.torch_internals import forward_stack, has_compiled, python_backward, pytree

_Edge = tuple[int, int]  # a node's place in the graph, and which of its outputs
_Gradients = Sequence[Tensor | None]
_Rest = ParamSpec("_Rest")
_STEP_IN_SHIFTS = 1 / 4  # of a narrow format's `clear_shift`


class _ValueRecorder(TorchFunctionMode):
    """Keeps the value of each tensor in the graph that a torch function takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[tuple[Node, int], Tensor] = {}

    def note(self, values: Any) -> None:
        for value in pytree().tree_leaves(values):
            tracked = isinstance(value, Tensor) and value.grad_fn
            if tracked and (dense := as_dense(value.detach())).layout == torch.strided:
                self.values.setdefault((value.grad_fn, value.output_nr), dense.clone())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.note(result)
        return result


def _values_at(op: VectorOp, x: Tensor) -> dict[_Edge, Tensor]:
    """Runs the forward at x, and returns the value on each edge of its graph."""
    tensors, recorder = op.tensors_at(x), _ValueRecorder()
    with recorder:
        outputs = op.call(tensors)
    recorder.note(outputs)
    places = {node: place for place, node in enumerate(graph_nodes(outputs))}
    leaves = {(get_gradient_edge(t).node, 0): t.detach() for t in tensors if t.requires_grad}
    seen = recorder.values | leaves
    return {(places[node], index): value for (node, index), value in seen.items() if node in places}


def _copied(tensors: _Gradients) -> _Gradients:
    return [None if tensor is None else as_dense(tensor).clone() for tensor in tensors]


def _watch_backward(op: VectorOp, u: Tensor) -> tuple[list[Node], list[tuple[Node, _Gradients, _Gradients]]]:
    """Returns the graph's nodes, and each that ran with the cotangents it got and the gradients it gave."""
    tensors, flows = op.tensors_at(op.x), []

    def note(node: Node, gradients: _Gradients, cotangents: _Gradients) -> None:
        flows.append((node, _copied(cotangents), _copied(gradients)))

    with torch.autograd.set_detect_anomaly(True, check_nan=False):  # for each node's line
        outputs = op.call(tensors)
    nodes = list(graph_nodes(outputs))
    for node in nodes:
        node.register_hook(partial(note, node))
    op.backward(outputs, tensors, u)
    return nodes, flows


def _describe(node: Node, nodes: Sequence[Node]) -> FaultyNode:
    """Returns a node's name, with the user's lines of its backward and of the call that made it."""
    code = getattr(inspect.unwrap(python_backward(node)), "__code__", None)
    backward_at = user_frame([(code.co_filename, code.co_firstlineno)]) if code else None
    called_at = user_frame_in_traceback(forward_stack(node))
    return FaultyNode(node.name(), backward_at, called_at, sum(bool(n.next_functions) for n in nodes) == 1)


def _optional(
    search: Callable[Concatenate[VectorOp, _Rest], FaultyNode | None],
) -> Callable[Concatenate[VectorOp, _Rest], FaultyNode | None]:
    """Makes a search give None unless the graph is the user's own and the op stands being watched."""

    def run(op: VectorOp, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> FaultyNode | None:
        try:
            return None if op.op.first or has_compiled() else search(op, *args, **kwargs)
        except Exception as error:
            op.op.carry_on_after(error)
            return None

    return run


@_optional
def node_with_error(op: VectorOp, vector: Tensor, output: int, error: float) -> FaultyNode | None:
    """Returns the node that accounts for the backward's `error` in an output's slope along `vector`."""
    relative = PRECISE_STEP if op.format == FLOAT64 else _STEP_IN_SHIFTS * op.format.clear_shift
    step = relative / largest(vector / op.unit)
    below, above = (_values_at(op, op.round(op.x + side * step * vector)) for side in (-1, 1))
    nodes, flows = _watch_backward(op, op.one_hot(output))

    def carried(edges: Iterable[_Edge], gradients: _Gradients) -> float:
        """Returns the sum of each edge's gradient times the slope of its value."""
        total = 0.0
        for edge, gradient in zip(edges, gradients, strict=True):
            if gradient is not None and gradient.any():
                if edge not in above or edge not in below:
                    return math.nan  # it lies inside one of torch's own functions
                change = (as_real(above[edge]).double() - as_real(below[edge]).double()).nan_to_num(0.0)
                total += float((as_real(gradient).double() * change).sum()) / (2 * step)
        return total

    places = {node: place for place, node in enumerate(nodes)}
    for node, cotangents, gradients in flows:
        got = carried(((places[node], index) for index in range(len(cotangents))), cotangents)
        wanted = [
            (edge, gradient)
            for edge, gradient in zip(node.next_functions, gradients, strict=False)
            if edge[0]
        ]
        gave = carried(
            [(places[cast(Node, n)], index) for (n, index), _ in wanted], [gradient for _, gradient in wanted]
        )
        if abs(gave - got - error) < abs(error) / 2:
            return _describe(node, nodes)
    return None


@_optional
def node_with_nan(op: VectorOp) -> FaultyNode | None:
    """Returns the first node that gives a gradient which is not finite."""
    nodes, flows = _watch_backward(op, random_signed(op.y, 0))
    for node, _, gradients in flows:
        if not all(gradient is None or bool(gradient.isfinite().all()) for gradient in gradients):
            return _describe(node, nodes)
    return None


def is_cut_off(op: VectorOp, output: int) -> bool:
    """Whether this output has no graph, or one that passes through once_differentiable's error node."""
    tensors = zip(op.call(op.tensors_at(op.x)), op.outputs, strict=True)
    tensor = next(tensor for tensor, block in tensors if output < block.stop)
    return not tensor.requires_grad or any(node.name().endswith("::Error") for node in graph_nodes([tensor]))
