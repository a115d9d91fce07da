"""Adds to a proven error what helps in mending it: its place in the graph, and its likely kind."""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import Discrepancy, MeasureDerivative
from gradcheck_cli.checks.derivative.probes.graph import is_cut_off, node_with_error
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.derivative.probes.sums import vector_of
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.tensors import OTHER_DRAW, random_signed

_LONGER = 8  # times a step that just moves the input


def with_details(setup: GradientSetup, found: Discrepancy, request: MeasureDerivative) -> Discrepancy:
    op, curve = setup.op, None
    if found.direction:
        vector = vector_of(op, found.direction)
    else:
        vector = torch.zeros_like(op.x)
        vector[found.coordinate] = 1.0
        line = Line(op, found.coordinate, found.output)  # in the op's dtype, as the user's test sees it
        curve = line.step_curve(found.scale, request.test_step, short_steps=setup.short_steps)
    # The float64 run shows each node's part more clearly, if it has the error too.
    runs = (setup.oracle, op) if setup.wider == "float64" else (op,)
    nodes = (node_with_error(run, vector, found.output, found.analytic - found.slope) for run in runs)
    return replace(
        found,
        curve=curve,
        severed=is_cut_off(op, found.output),
        moved=setup.moved,
        in_float64=setup.in_float64,
        node=next(filter(None, nodes), None),
        surrogate=_is_flat_or_identity(op, found),
        backward_draws=request.point.wrappers.pinned and _backward_draws_random_numbers(op),
    )


def _is_flat_or_identity(op: VectorOp, found: Discrepancy) -> bool:
    """Whether the forward is flat in this input or hands it on, as a straight-through estimator's does."""
    span = op.block_of(found.coordinate).span
    written = next(block.span for block in op.outputs if block.start <= found.output < block.stop)
    step = torch.zeros_like(op.x)
    step[span] = (random_signed(op.x, OTHER_DRAW) * op.unit)[span] * max(
        2 * op.format.eps, op.format.eps**0.75
    )
    points = [op.round(op.x + times * step) for times in (1, _LONGER)]
    near, far = map(op.values, points)
    if torch.equal(op.y[written], op.x[span]) and torch.equal(far[written], points[1][span]):
        return True
    if found.pattern and found.pattern.kind == "flat":
        return True
    # A slope moves the same outputs however short the step. A staircase moves fewer.
    return abs(found.slope) <= 2 * found.bar and 2 * int((near != op.y).sum()) <= int((far != op.y).sum())


def _backward_draws_random_numbers(op: VectorOp) -> bool:
    tensors = op.tensors_at(op.x)
    outputs, before = op.call(tensors), generator_states(op.device)
    op.backward(outputs, tensors, random_signed(op.y, 0))
    return generator_states(op.device) != before
