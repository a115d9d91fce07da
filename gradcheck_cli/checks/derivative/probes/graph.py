"""Finds the node of autograd's graph at which an error arises.

Move the op's inputs a little, and note how every tensor in the graph changes. For a right node, the sum of
grad_input * (change of that input) equals the sum of grad_output * (change of that output). The difference
between the two sums is that node's part of the error.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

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
_STEP_IN_SHIFTS = 1 / 4  # of a narrow format's `shift_above_noise`


class _ValueRecorder(TorchFunctionMode):
    """Keeps the value of each tensor in the graph that a torch function takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[tuple[Node, int], Tensor] = {}

    def note(self, values: Any) -> None:
        """Copies each tensor among these nested values, under the node and the output that made it."""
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
    """Runs the forward at x, and returns each tensor in its graph, keyed so that two runs compare."""
    tensors, recorder = op.tensors_at(x), _ValueRecorder()
    with recorder:
        outputs = op.call(tensors)
    recorder.note(outputs)
    places = {node: place for place, node in enumerate(graph_nodes(outputs))}
    leaves = {(get_gradient_edge(t).node, 0): t.detach() for t in tensors if t.requires_grad}
    seen = recorder.values | leaves
    return {(places[node], index): value for (node, index), value in seen.items() if node in places}


def _copied(tensors: _Gradients) -> _Gradients:
    """Returns dense copies, since autograd may later add to a gradient in place."""
    return [None if tensor is None else as_dense(tensor).clone() for tensor in tensors]


def _watch_backward(op: VectorOp, u: Tensor) -> tuple[list[Node], list[tuple[Node, _Gradients, _Gradients]]]:
    """Runs a backward. Returns the graph's nodes, and each that ran with its grad_outputs and grad_inputs."""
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


def _is_users_graph(op: VectorOp) -> bool:
    """Whether its nodes mean something to the user: not in a double backward, nor after torch.compile."""
    return not op.op.first and not has_compiled()


def _inner_product(pairs: Iterable[tuple[_Edge, Tensor | None]], slopes: dict[_Edge, Tensor]) -> float:
    """Returns the sum, over these tensors of the graph, of each one's gradient times its slope."""
    total = 0.0
    for edge, gradient in pairs:
        if gradient is not None and gradient.any():
            if edge not in slopes:
                return math.nan  # it lies inside one of torch's own functions
            total += float((as_real(gradient).double() * slopes[edge]).sum())
    return total


def _slopes_in_graph(op: VectorOp, vector: Tensor) -> dict[_Edge, Tensor]:
    """Returns the central difference of each tensor in the graph, as the inputs move along `vector`."""
    relative = PRECISE_STEP if op.format == FLOAT64 else _STEP_IN_SHIFTS * op.format.shift_above_noise
    step = relative / largest(vector / op.unit)
    below, above = (_values_at(op, op.round(op.x + side * step * vector)) for side in (-1, 1))
    return {
        edge: (as_real(value).double() - as_real(below[edge]).double()).nan_to_num(0.0) / (2 * step)
        for edge, value in above.items()
        if edge in below and below[edge].shape == value.shape
    }


def node_with_error(op: VectorOp, vector: Tensor, output: int, error: float) -> FaultyNode | None:
    """Returns the node that accounts for the backward's `error` in an output's slope along `vector`."""
    if not _is_users_graph(op):
        return None
    with op.ignoring_errors():  # it may refuse to be watched
        slopes = _slopes_in_graph(op, vector)
        nodes, flows = _watch_backward(op, op.one_hot(output))
        places = {node: place for place, node in enumerate(nodes)}
        for node, grad_outputs, grad_inputs in flows:
            got = [((places[node], index), gradient) for index, gradient in enumerate(grad_outputs)]
            pairs = zip(node.next_functions, grad_inputs, strict=False)
            gave = [((places[source], index), gradient) for (source, index), gradient in pairs if source]
            if abs(_inner_product(gave, slopes) - _inner_product(got, slopes) - error) < abs(error) / 2:
                return _describe(node, nodes)
    return None


def node_with_nan(op: VectorOp) -> FaultyNode | None:
    """Returns the first node that gives a gradient which is not finite."""
    if not _is_users_graph(op):
        return None
    with op.ignoring_errors():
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
