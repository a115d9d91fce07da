"""Adds to a proven error what helps in mending it: its place in the graph, and its likely kind."""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import Discrepancy
from gradcheck_cli.checks.derivative.probes.directions import vector_of
from gradcheck_cli.checks.derivative.probes.graph import is_cut_off, node_with_error
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.tensors import OTHER_DRAW, random_signed

_LONGER = 8  # times a step that just moves the input


def with_details(setup: GradientSetup, found: Discrepancy) -> Discrepancy:
    """Returns a proven error with how it was measured, and with clues to its cause."""
    op, request, curve = setup.op, setup.request, None
    if found.direction:
        vector = vector_of(op, found.direction)
    else:
        vector = torch.zeros_like(op.x)
        vector[found.coordinate] = 1.0
        line = Line(op, found.coordinate, found.output)  # in the op's dtype, as the user's test sees it
        curve = line.step_curve(found.scale, request.failing_eps, short_steps=setup.short_steps)
    # The float64 run shows each node's part more clearly, if it has the error too.
    runs = (setup.oracle, op) if setup.wider == "float64" else (op,)
    nodes = (node_with_error(run, vector, found.output, found.analytic - found.slope) for run in runs)
    return replace(
        found,
        wider=setup.wider,
        moved=setup.distance_moved,
        in_float64=setup.in_float64,
        curve=curve,
        graph_is_cut=is_cut_off(op, found.output),
        node=next(filter(None, nodes), None),
        surrogate=found.pattern.kind == "flat" or _is_flat_or_identity(op, found),
        backward_is_random=request.point.wrappers.pinned and _backward_draws_random_numbers(op),
    )


def _is_flat_or_identity(op: VectorOp, found: Discrepancy) -> bool:
    """Whether the forward hands the faulty input on unchanged, or is a staircase in it.

    The wrong gradient may then be meant, as in a gradient reversal or a straight-through estimator.
    """
    input_span = op.block_of(found.coordinate).span
    output_span = next(block.span for block in op.outputs if found.output < block.stop)
    step, shortest = torch.zeros_like(op.x), max(2 * op.format.eps, op.format.eps**0.75)
    step[input_span] = (random_signed(op.x, OTHER_DRAW) * op.unit)[input_span] * shortest
    near_x, far_x = op.round(op.x + step), op.round(op.x + _LONGER * step)
    near_y, far_y = op.values(near_x), op.values(far_x)
    if torch.equal(op.y[output_span], op.x[input_span]) and torch.equal(
        far_y[output_span], far_x[input_span]
    ):
        return True
    # A slope moves the same outputs however short the step. A staircase moves fewer.
    return abs(found.slope) <= 2 * found.bar and 2 * int((near_y != op.y).sum()) <= int((far_y != op.y).sum())


def _backward_draws_random_numbers(op: VectorOp) -> bool:
    """Whether a backward advances a random generator, as one that draws a new dropout mask does."""
    tensors = op.tensors_at(op.x)
    outputs, before = op.call(tensors), generator_states(op.device)
    op.backward(outputs, tensors, random_signed(op.y, 0))
    return generator_states(op.device) != before
