"""A NaN or infinity from the backward: is the true slope finite there?"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import NonFinite
from gradcheck_cli.checks.derivative.probes.nodes import if_found, node_with_nan
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.ops.tensors import largest, signed
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.rounding.tolerances import FEW, noise_bound

# Over steps this far apart, even a square root's slope at 0 grows thirtyfold.
_SHORT_STEP, _LONGER, _LONG_STEP = 1e-10, 1e3, 0.1
_SHORTEST_STEP = FLOAT32.smallest**0.5  # whose square is still a number


def _changes(truth: VectorOp, size: Tensor, step: float) -> Tensor:
    """Returns each output's change, by direction. One singular element can spread NaN, so all move."""
    moves = [sign * step * signed(truth.x, seed) * size for seed in range(2) for sign in (1, -1)]
    return torch.stack([truth.values(truth.round(truth.x + move)) - truth.y for move in moves]).abs()


def _steepening(truth: VectorOp, size: Tensor, sigma: Tensor) -> Tensor:
    """Marks the outputs whose slopes grow as the step shrinks, by more than this noise explains."""
    short = max(_SHORT_STEP, FEW * truth.format.eps)
    long = min(short * _LONGER, _LONG_STEP)
    near, far = (_changes(truth, size, step) / step for step in (short, long))
    level = near <= FEW * far.amax(1, keepdim=True) + noise_bound(math.sqrt(2) * sigma) / short
    return ~level.all(0)


def _slope_under_a_floor(truth: VectorOp, zeros: Tensor, outputs: Tensor) -> float | None:
    """Returns the slope at which these outputs level off as the inputs' zeros take ever shorter steps.

    A zero can take any step, and a floor such as a normalisation's eps is often far below the usual one.
    """
    rounding = spacing(truth.y, truth.outputs)[outputs]
    step = max(_SHORT_STEP, truth.format.eps)
    while step > _SHORTEST_STEP:
        near, far = (_changes(truth, zeros, t)[:, outputs].amax(0) / t for t in (step, step * _LONGER))
        if bool(((near * step > FEW * rounding) & (near <= FEW * far)).all()):
            return largest(near) / largest(zeros)
        step /= FEW
    return None


def _finite_slope(pair: GradientAndTruth, coordinate: int) -> float | None:
    """Returns the forward's steepest slope, or None if that has no bound or the dtype cannot hold it."""
    truth, own = pair.truth.vector_op, pair.own.vector_op
    limit = torch.finfo(own.inputs[own.input_of(coordinate)].real_dtype).max / 2
    if bool(_steepening(truth, truth.x.abs().nan_to_num(0.0, 0.0, 0.0), pair.sigma).any()):
        return None
    # A root's cusp at zero passes for noise, so only rounding is allowed for there.
    zeros = truth.unit * (truth.x == 0)
    steep = _steepening(truth, zeros, truth.format.eps * truth.y.abs())
    if bool(steep.any()):
        slope = _slope_under_a_floor(truth, zeros, steep)
        return slope if slope and slope < limit else None
    slopes = pair.climb(torch.tensor([coordinate], device=own.device), scale=1.0).value[0]
    return float(slopes[slopes.abs().argmax()]) if float(slopes.abs().sum()) < limit else None


def examine_non_finite(pair: GradientAndTruth, gradient: Tensor) -> NonFinite:
    """Describes the worst element of `gradient`, the backward's result for a dense cotangent."""
    own = pair.own.vector_op
    bad = ~gradient.isfinite()
    coordinate = int((gradient.isinf().int() + bad.int()).argmax())
    return NonFinite(
        own.place(coordinate),
        float(own.x[coordinate]),
        float(gradient[coordinate]),
        _finite_slope(pair, coordinate),
        int(bad.sum()),
        float(bad[own.inputs[own.input_of(coordinate)].span].double().mean()),
        if_found(own, partial(node_with_nan, own)),
    )
