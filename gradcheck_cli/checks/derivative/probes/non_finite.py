"""Tells whether a NaN or infinity from the backward is a defect, or the true slope is unbounded there."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import NonFinite
from gradcheck_cli.checks.derivative.probes.graph import node_with_nan
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest, random_signed
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.rounding.tolerances import FEW_ULPS, noise_bound

# Over steps this far apart, even a square root's slope at 0 grows thirtyfold.
_SHORT_STEP, _LONGER, _LONG_STEP = 1e-10, 1e3, 0.1
_MOST_GROWTH = 4  # of a bounded slope, from the long step to the short one
_SHORTER = 4  # times, from one step to the next
_SHORTEST_STEP = FLOAT32.smallest**0.5  # whose square is still a number


def _changes(oracle: VectorOp, size: Tensor, step: float) -> Tensor:
    """Returns each output's change in four directions. All inputs move, since any one can spread NaN."""
    moves = [sign * step * random_signed(oracle.x, seed) * size for seed in range(2) for sign in (1, -1)]
    return torch.stack([oracle.values(oracle.round(oracle.x + move)) - oracle.y for move in moves]).abs()


def _steepening(oracle: VectorOp, size: Tensor, sigma: Tensor) -> Tensor:
    """Marks the outputs whose slopes grow as the step shrinks, by more than this noise explains."""
    short = max(_SHORT_STEP, FEW_ULPS * oracle.format.eps)
    long = min(short * _LONGER, _LONG_STEP)
    near, far = (_changes(oracle, size, step) / step for step in (short, long))
    level = near <= _MOST_GROWTH * far.amax(1, keepdim=True) + noise_bound(math.sqrt(2) * sigma) / short
    return ~level.all(0)


def _slope_under_a_floor(oracle: VectorOp, zeros: Tensor, outputs: Tensor) -> float | None:
    """Returns the slope at which these outputs level off as the inputs' zeros take ever shorter steps.

    A zero can take any step, and a floor such as a normalisation's eps is often far below the usual one.
    """
    rounding = oracle.y_spacing[outputs]
    step = max(_SHORT_STEP, oracle.format.eps)
    while step > _SHORTEST_STEP:
        near, far = (_changes(oracle, zeros, t)[:, outputs].amax(0) / t for t in (step, step * _LONGER))
        if bool(((near * step > FEW_ULPS * rounding) & (near <= _MOST_GROWTH * far)).all()):
            return largest(near) / largest(zeros)
        step /= _SHORTER
    return None


def _finite_slope(setup: GradientSetup, coordinate: int) -> float | None:
    """Returns the forward's steepest slope, or None if that has no bound or the dtype cannot hold it."""
    oracle, op = setup.oracle, setup.op
    limit = torch.finfo(op.block_of(coordinate).real_dtype).max / 2
    if bool(_steepening(oracle, oracle.x.abs().nan_to_num(0.0, 0.0, 0.0), setup.sigma).any()):
        return None
    # A root's cusp at zero passes for noise, so only rounding is allowed for there.
    zeros = oracle.unit * (oracle.x == 0)
    steep = _steepening(oracle, zeros, oracle.format.eps * oracle.y.abs())
    if bool(steep.any()):
        slope = _slope_under_a_floor(oracle, zeros, steep)
        return slope if slope and slope < limit else None
    slopes = setup.slopes(torch.tensor([coordinate], device=op.device), 1.0).value[0]
    return float(slopes[slopes.abs().argmax()]) if float(slopes.abs().sum()) < limit else None


def describe_non_finite(setup: GradientSetup, gradient: Tensor) -> NonFinite:
    """Describes the worst element of `gradient`, the backward's result for a dense cotangent."""
    op = setup.op
    bad = ~gradient.isfinite()
    coordinate = int((gradient.isinf().int() + bad.int()).argmax())
    return NonFinite(
        op.place(coordinate),
        float(op.x[coordinate]),
        float(gradient[coordinate]),
        _finite_slope(setup, coordinate),
        int(bad.sum()),
        float(bad[op.block_of(coordinate).span].double().mean()),
        node_with_nan(op),
    )
