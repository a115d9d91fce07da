"""Tells whether a NaN or infinity from the backward is a defect, or the true slope is unbounded there."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.judge import location_of, name_node
from gradcheck_cli.checks.derivative.probes.graph import node_with_nan
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import all_finite, largest, random_signed
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import count, number
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.rounding.tolerances import FEW_ULPS, noise_bound

# Over steps this far apart, even a square root's slope at 0 grows thirtyfold.
_SHORT_STEP, _LONGER, _LONG_STEP = 1e-10, 1e3, 0.1
_MOST_GROWTH = 4  # of a bounded slope, from the long step to the short one
_SHORTER = 4  # times, from one step to the next
_SHORTEST_STEP = FLOAT32.smallest**0.5  # whose square is still a number


def non_finite_forward(point: Point) -> Finding:
    """Returns the finding for inputs on which the output itself is not finite, so that it has no slope."""
    evidence = [f"The output holds NaN or infinity on seed {point.seed}, before any step is taken."]
    return finding("error", "domain", "The forward itself is not finite.", evidence, point, subject="forward")


def find_non_finite_gradient(setup: GradientSetup) -> Finding | None:
    """Returns a finding if the backward gives NaN or infinity.

    That is a defect if the forward has a finite slope there. If not, as sqrt at 0, the inputs are at fault.
    """
    op, point = setup.op, setup.request.point
    gradient = op.vjp(op.x, random_signed(op.y, 0))[1]
    if all_finite(gradient) and not setup.request.projected:
        # The Jacobian's one-hot cotangents can give 0 * inf where a random one does not. A sum keeps the NaN.
        gradient = setup.jacobians.analytic.double().sum(1)
    if all_finite(gradient):
        return None
    bad = ~gradient.isfinite()
    coordinate = int((gradient.isinf().int() + bad.int()).argmax())  # an infinity is nearer the source
    place, analytic, total = op.place(coordinate), float(gradient[coordinate]), int(bad.sum())
    at = f"At {place} = {number(float(op.x[coordinate]), 6)}, backward gives {analytic}"
    if (slope := _steepest_slope(setup, coordinate)) is None:
        summary = "The inputs lie on the edge of the op's domain."
        evidence = [f"{at}, and the forward has no finite slope in this dtype there either."]
        return finding("error", "domain", summary, evidence, point, place, subject="edge")
    node, what = node_with_nan(op), "NaN" if math.isnan(analytic) else "infinite"
    evidence = [
        f"{at}, but the forward is finite and no slope there exceeds {number(slope)}.",
        f"{count(total, 'element')} of the gradients {'is' if total == 1 else 'are'} not finite.",
        *name_node(node, "It begins"),
    ]
    return finding(
        "wrong-gradient",
        "non-finite",
        f"The gradient of {place.name} is {what}, and should be finite.",
        evidence,
        point,
        place,
        location=location_of(node),
        size=Size(None, float(bad[op.block_of(coordinate).span].double().mean())),
    )


def _steepest_slope(setup: GradientSetup, coordinate: int) -> float | None:
    """Returns the forward's steepest slope, or None if that has no bound or the dtype cannot hold it."""
    oracle, op = setup.oracle, setup.op
    limit = torch.finfo(op.block_of(coordinate).real_dtype).max / 2
    if bool(_steepens(oracle, oracle.x.abs().nan_to_num(0.0, 0.0, 0.0), setup.sigma).any()):
        return None
    # Relative steps leave zeros in place, so those move next. A root's cusp at zero would pass for noise, so
    # only the outputs' last bit is allowed for.
    zeros = oracle.unit * (oracle.x == 0)
    steep = _steepens(oracle, zeros, oracle.format.eps * oracle.y.abs())
    if bool(steep.any()):
        slope = _slope_close_to_zero(oracle, zeros, steep)
        return slope if slope and slope < limit else None
    slopes = setup.slopes(torch.tensor([coordinate], device=op.device), 1.0).value[0]
    return largest(slopes) if float(slopes.abs().sum()) < limit else None


def _changes(oracle: VectorOp, sizes: Tensor, step: float) -> Tensor:
    """Returns how far each output moves, in four random directions, when each input moves by `step * sizes`.

    All inputs move, since any one of them can spread a NaN through the backward.
    """
    moves = [sign * step * random_signed(oracle.x, seed) * sizes for seed in range(2) for sign in (1, -1)]
    return torch.stack([oracle.values(oracle.round(oracle.x + move)) - oracle.y for move in moves]).abs()


def _steepens(oracle: VectorOp, sizes: Tensor, sigma: Tensor) -> Tensor:
    """Marks the outputs whose slopes grow as the step shrinks, by more than the noise `sigma` explains."""
    short = max(_SHORT_STEP, FEW_ULPS * oracle.format.eps)
    long = min(short * _LONGER, _LONG_STEP)
    near, far = (_changes(oracle, sizes, step) / step for step in (short, long))
    is_level = near <= _MOST_GROWTH * far.amax(1, keepdim=True) + noise_bound(math.sqrt(2) * sigma) / short
    return ~is_level.all(0)


def _slope_close_to_zero(oracle: VectorOp, zeros: Tensor, outputs: Tensor) -> float | None:
    """Returns the slope at which these outputs level off as the inputs' zeros take ever shorter steps.

    x / max(|x|, eps) looks infinitely steep at 0 until the step is under eps. None means that it never does.
    """
    rounding = oracle.y_spacing[outputs]
    step = max(_SHORT_STEP, oracle.format.eps)
    while step > _SHORTEST_STEP:
        near, far = (_changes(oracle, zeros, t)[:, outputs].amax(0) / t for t in (step, step * _LONGER))
        if bool(((near * step > FEW_ULPS * rounding) & (near <= _MOST_GROWTH * far)).all()):
            return largest(near) / largest(zeros)
        step /= _SHORTER
    return None
