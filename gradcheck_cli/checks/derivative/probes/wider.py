"""Finds a float64 forward to take true slopes from: the op's own float64 run, or the user's reference."""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import FindWiderForward
from gradcheck_cli.checks.derivative.probes.arithmetic import find_arithmetic
from gradcheck_cli.checks.facts import Arithmetic, OracleSource, WiderForward
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import gap, largest
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT64, widest_dtype
from gradcheck_cli.rounding.tolerances import exceeds_reordering, noise_bound


def find_wider_forward(worker: WorkerState, request: FindWiderForward) -> WiderForward:
    """Returns the format that the op computes in, and which float64 forward gives the same outputs, if any.

    Finite differences of that forward are far less noisy than those of a float32 or 16-bit op.
    """
    point, op = request.point, VectorOp(worker.op_at(request.point))
    if point.by_reference and op.format == BFLOAT16:  # anything narrower is for the reference to show
        return WiderForward(Arithmetic(op.format), None, runs_wider=False)
    jacobians = Jacobians(op)
    arithmetic = find_arithmetic(jacobians, short_steps=point.execution.short_steps, watch=request.intrusive)
    if not (request.wider and request.intrusive):
        return WiderForward(arithmetic, None, runs_wider=False)
    short_steps = point.execution.short_steps or arithmetic.quantises
    in_float64 = None if op.format == FLOAT64 else wider_op(worker, point, op, "float64")
    if in_float64 and not outputs_match(jacobians, in_float64, short_steps=short_steps):
        in_float64 = None
    found = WiderForward(
        arithmetic, "float64" if in_float64 else None, op.format == FLOAT64 or bool(in_float64)
    )
    if (reference := wider_op(worker, point, op, "reference")) is None:
        return found
    if not outputs_match(jacobians, reference, short_steps=short_steps):
        apart = largest(gap(op.y, reference.y)) / (largest(op.y) or 1.0)
        return replace(found, reference_gap=apart if exceeds_reordering(apart, FLOAT64) else None)
    # The reference is needed only if the op keeps narrow arithmetic inside, even when it is given float64.
    inner = arithmetic.format
    if in_float64:
        inner = NoiseSource.sampled(in_float64).narrowest_format(FLOAT64, short_steps=short_steps)
    return found if inner == FLOAT64 else replace(found, best="reference")


def wider_op(worker: WorkerState, point: Point, op: VectorOp, kind: OracleSource) -> VectorOp | None:
    """Returns the op or its reference in float64, on the op's own rounded inputs, or None if it won't run."""
    try:
        wide = worker.op_at(replace(point, dtype=widest_dtype(point.dtype)))
        if (call := wide.flat.reference if kind == "reference" else wide.flat.call) is None:
            return None
        tensors = tuple(
            mine.detach().to(theirs.dtype).requires_grad_(mine.requires_grad)
            for mine, theirs in zip(op.tensors, wide.flat.tensors, strict=True)
        )
        wider = VectorOp(OpUnderTest(replace(wide.flat, call=call, tensors=tensors), wide.pulse, wide.first))
    except Exception as error:
        op.op.carry_on_after(error)
        return None
    alike = wider.y.shape == op.y.shape and wider.x.shape == op.x.shape
    if not alike or any(block.real_dtype != torch.float64 for block in wider.inputs):
        return None
    wider.x, wider.unit = op.x, op.unit  # the same numbers, which a large op must not hold twice
    return wider


def outputs_match(jacobians: Jacobians, wider: VectorOp, *, short_steps: bool) -> bool:
    """Whether a float64 forward gives the op's outputs at these inputs, up to the op's rounding noise.

    If it does not, it is another function, and its slopes say nothing of the op's backward.
    """
    op = jacobians.vector_op
    apart = gap(op.y, wider.y)
    if bool((apart <= op.format.typical_error * op.y.abs()).all()):
        return True  # without the two hundred forward calls that measuring the noise takes
    noise = jacobians.noise(short_steps=short_steps)
    rounding_of_terms = op.format.typical_error * noise.magnitude  # which may be larger than their sum
    return bool((apart <= noise_bound(noise.sigma) + rounding_of_terms).all())
