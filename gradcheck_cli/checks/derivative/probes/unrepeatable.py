"""A Jacobian takes hundreds of backward calls, and so can meet a race that the repeats did not."""

from __future__ import annotations

import torch

from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.isolation.messages import Spread
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, largest, signed
from gradcheck_cli.rounding.formats import FLOAT32, coarsest
from gradcheck_cli.rounding.tolerances import lost_update_limit


def find_unrepeatable(pair: GradientAndTruth) -> Spread | None:
    """Measures the Jacobian again if it does not add up to a dense backward, or differs from its repeat."""
    jacobians, vector_op = pair.own, pair.own.vector_op
    first, u = jacobians.analytic, signed(vector_op.y, OTHER_DRAW)
    measured = [first, *jacobians.repeated_analytic]
    misfit = gap(first @ u.to(first.dtype), vector_op.gradient(vector_op.x, u))
    if len(measured) > 1:
        misfit += (first - measured[1]).abs_().amax(1)
    rounding, everything = coarsest(FLOAT32, pair.arithmetic.format), torch.arange(len(u), device=u.device)
    scales = [largest(first[block.span]) for block in vector_op.inputs]
    # A sum that cancels may vary by as much as it is large.
    floor = rounding.allowance * max(*scales, largest(vector_op.y) * rounding.eps)
    limits = [max(lost_update_limit(rounding) * scale, floor) for scale in scales]
    suspects = [
        index
        for index, block in enumerate(vector_op.inputs)
        if largest(misfit[block.span]) > limits[index] and not pair.vanishing[index]
    ]
    if not suspects:
        return None
    if jacobians.backward.evaluator is not jacobians.plain:
        measured = [jacobians.plain.rows(everything).T]
    again = jacobians.plain.rows(everything).T
    for index in suspects:
        block = vector_op.inputs[index]
        gaps = [gap(again[block.span], other[block.span]).amax(1) for other in measured]
        size, row = torch.stack(gaps).amax(0).max(0)
        if limits[index] < float(size) < torch.inf:
            place = vector_op.place(block.start + int(row))
            return Spread(float(size), scales[index], rounding, "backward", place)
    return None
