"""More precise versions of the op: its own float64 run, and the user's reference."""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import FindWiderForward
from gradcheck_cli.checks.derivative.probes.narrowest import find_arithmetic
from gradcheck_cli.checks.facts import Arithmetic, WiderForward, Witness
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.noise import Noise, forward_noise
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import gap, largest
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT64, widest_dtype
from gradcheck_cli.rounding.tolerances import exceeds_reordering, noise_bound


def witness_op(worker: WorkerState, point: Point, own: VectorOp, witness: Witness) -> VectorOp | None:
    """Returns the witness on the op's own rounded inputs, or None if there is none that runs."""
    try:
        wide = worker.op_at(replace(point, dtype=widest_dtype(point.dtype)))
        if witness == "reference":
            if wide.flat.reference is None:
                return None
            wide = OpUnderTest(replace(wide.flat, call=wide.flat.reference), wide.pulse, wide.first)
        tensors = [
            mine.detach().to(theirs.dtype).requires_grad_(mine.requires_grad)
            for mine, theirs in zip(own.tensors, wide.flat.tensors, strict=True)
        ]
        wide = OpUnderTest(replace(wide.flat, tensors=tuple(tensors)), wide.pulse, wide.first)
        vector_op = VectorOp(wide)
    except Exception as error:
        own.op.carry_on_after(error)
        return None
    alike = vector_op.y.shape == own.y.shape and vector_op.x.shape == own.x.shape
    if not alike or any(block.real_dtype != torch.float64 for block in vector_op.inputs):
        return None
    vector_op.x, vector_op.unit = own.x, own.unit  # the same numbers, which a large op must not hold twice
    return vector_op


def matches(own: VectorOp, witness: VectorOp, noise: Noise) -> bool:
    """Whether the two differ by rounding only. If not, the witness is another function and proves nothing."""
    return bool(
        (gap(own.y, witness.y) <= noise_bound(noise.sigma) + own.format.typical_loss * noise.magnitude).all()
    )


def find_wider_forward(worker: WorkerState, request: FindWiderForward) -> WiderForward:
    own = VectorOp(worker.op_at(request.point))
    if request.point.by_reference and own.format == BFLOAT16:
        return WiderForward(
            Arithmetic(own.format), None, runs_wider=False
        )  # the reference must show any narrower
    arithmetic, noise = find_arithmetic(
        own, short_steps=request.point.execution.short_steps, watch=request.intrusive
    )
    if not (request.wider and request.intrusive):
        return WiderForward(arithmetic, None, runs_wider=False)
    best: Witness | None = None
    precise = arithmetic.format == FLOAT64
    runs_wider = own.format == FLOAT64
    twin = None if runs_wider else witness_op(worker, request.point, own, "float64")
    if twin is not None and matches(own, twin, noise):
        best, runs_wider = "float64", True
        precise = (
            forward_noise(
                twin, short_steps=request.point.execution.short_steps or arithmetic.quantises
            ).apparent_format()
            == FLOAT64
        )
    reference = witness_op(worker, request.point, own, "reference")
    if reference is not None and not matches(own, reference, noise):
        difference = largest(gap(own.y, reference.y)) / (largest(own.y) or 1.0)
        return WiderForward(
            arithmetic, best, runs_wider, difference if exceeds_reordering(difference, FLOAT64) else None
        )
    return WiderForward(
        arithmetic, "reference" if reference is not None and not precise else best, runs_wider
    )
