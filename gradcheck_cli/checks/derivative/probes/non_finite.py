"""A NaN or infinity from the backward: is the true slope finite there?"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import NonFinite
from gradcheck_cli.checks.derivative.probes.nodes import if_found, node_with_nan
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.ops.tensors import signed
from gradcheck_cli.tolerances import FEW, noise_bound

# Over steps this far apart, even a square root's slope at 0 grows thirtyfold.
_SHORT_STEP, _LONGER, _LONG_STEP = 1e-10, 1e3, 0.1


def _slopes_are_bounded(pair: GradientAndTruth) -> bool:
    """Whether slopes stay level as the step shrinks. One singular element can spread NaN, so all move."""
    truth = pair.truth.vector_op
    short = max(_SHORT_STEP, FEW * truth.format.eps)
    long = min(short * _LONGER, _LONG_STEP)
    size = truth.x.abs().where(truth.x != 0, truth.unit).nan_to_num(0.0, 0.0, 0.0)
    for seed in range(2):
        for sign in (1, -1):
            direction = sign * signed(truth.x, seed) * size
            near, far = (
                (truth.values(truth.round(truth.x + t * direction)) - truth.y).abs() / t
                for t in (short, long)
            )
            if not bool((near <= FEW * far.max() + noise_bound(math.sqrt(2) * pair.sigma) / short).all()):
                return False
    return True


def examine_non_finite(pair: GradientAndTruth, gradient: Tensor) -> NonFinite:
    """Describes the worst element of `gradient`, the backward's result for a dense cotangent."""
    own = pair.own.vector_op
    bad = ~gradient.isfinite()
    coordinate = int((gradient.isinf().int() + bad.int()).argmax())
    slope = None
    if _slopes_are_bounded(pair):
        slopes = pair.climb(torch.tensor([coordinate], device=own.device), scale=1.0)
        steepest = float(slopes.value[0, slopes.value[0].abs().argmax()])
        # A slope that the dtype cannot hold overflows through no fault of the backward.
        limit = torch.finfo(own.inputs[own.input_of(coordinate)].real_dtype).max
        slope = steepest if 2 * float(slopes.value.abs().sum()) < limit else None
    return NonFinite(
        own.place(coordinate),
        float(own.x[coordinate]),
        float(gradient[coordinate]),
        slope,
        int(bad.sum()),
        if_found(own, partial(node_with_nan, own)),
    )
