"""Tells a forward on which a backward can only be a surrogate: a flat one, or the identity."""

from __future__ import annotations

import torch

from gradcheck_cli.checks.derivative.data import Discrepancy
from gradcheck_cli.numerics.series import values_at
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import OTHER_DRAW, signed

_LONGER = 8


def is_flat_or_identity(own: VectorOp, found: Discrepancy) -> bool:
    span = own.inputs[own.input_of(found.coordinate)].span
    written = next(block.span for block in own.outputs if block.start <= found.output < block.stop)
    step = torch.zeros_like(own.x)
    step[span] = (signed(own.x, OTHER_DRAW) * own.unit)[span] * max(2 * own.format.eps, own.format.eps**0.75)
    points = [own.round(own.x + times * step) for times in (1, _LONGER)]
    near, far = (values_at(own, point[None])[0] for point in points)
    if torch.equal(own.y[written], own.x[span]) and torch.equal(far[written], points[1][span]):
        return True
    if found.pattern and found.pattern.kind == "flat":
        return True
    # A slope moves the same outputs however short the step. A staircase moves fewer.
    return abs(found.slope) <= 2 * found.bar and 2 * int((near != own.y).sum()) <= int((far != own.y).sum())
