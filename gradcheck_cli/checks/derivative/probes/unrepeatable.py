"""Looks for a rare race. A Jacobian takes hundreds of backward calls, far more than the repeats made."""

from __future__ import annotations

import torch

from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.isolation.messages import Spread
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, largest, random_signed
from gradcheck_cli.rounding.formats import FLOAT32, coarsest
from gradcheck_cli.rounding.tolerances import lost_update_limit


def find_unrepeatable(setup: GradientSetup) -> Spread | None:
    """Returns a large difference between two measurements of the backward's Jacobian, if there is one.

    It measures again only if the Jacobian differs from a trial's repeat, or its rows do not add up to the
    gradient for a dense cotangent.
    """
    jacobians, op = setup.jacobians, setup.op
    earlier, u = [jacobians.analytic], random_signed(op.y, OTHER_DRAW)
    misfit = gap(earlier[0] @ u.to(op.dtype), op.gradient(u))
    if jacobians.repeated_analytic is not None:
        earlier.append(jacobians.repeated_analytic)
        misfit += (earlier[0] - earlier[1]).abs_().amax(1)
    rounding = coarsest(FLOAT32, setup.arithmetic.format)
    scales = [largest(earlier[0][block.span]) for block in op.inputs]
    # A sum that cancels may vary by as much as it is large.
    floor = rounding.allowance * max(*scales, largest(op.y) * rounding.eps)
    limits = [max(lost_update_limit(rounding) * scale, floor) for scale in scales]
    suspects = [
        index
        for index, block in enumerate(op.inputs)
        if largest(misfit[block.span]) > limits[index] and not setup.vanishes[index]
    ]
    if not suspects:
        return None
    everything = torch.arange(len(u), device=u.device)
    if jacobians.backward.evaluator is not jacobians.plain:  # only plain calls can show the op's own race
        earlier = [jacobians.plain.rows(everything).T]
    again = jacobians.plain.rows(everything).T
    for index in suspects:
        block = op.inputs[index]
        gaps = [gap(again[block.span], other[block.span]).amax(1) for other in earlier]
        size, row = torch.stack(gaps).amax(0).max(0)
        if limits[index] < float(size) < torch.inf:
            return Spread(float(size), scales[index], rounding, "backward", op.place(block.start + int(row)))
    return None
