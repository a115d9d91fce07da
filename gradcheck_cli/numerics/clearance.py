"""Moves inputs away from kinks, as a user who takes that advice would."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.slopes import slopes_at_step
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest, random_signed
from gradcheck_cli.plans.cost import BLOCK_ENTRIES
from gradcheck_cli.rounding.tolerances import noise_bound

_ROUNDS = 12
_MOVE = 4  # times the distance to keep, so that a move most often lands clear
_SHIFT_WEIGHT = 4  # of the central slope's change with the step, which then weighs as the bend does
_NOISE_GAIN = math.hypot(1, 4, 6, 4, 1)  # the weights of a fourth difference
_SMALL_BEND = 2e-3  # of the largest slope; a test at torch's rtol steps over it and passes


def _near_kinks(
    jacobians: Jacobians, coordinates: torch.Tensor, distance: float, sigma: torch.Tensor
) -> torch.Tensor:
    """Returns the coordinates at which the gap between left and right slopes fails to halve with the step."""
    step = torch.full_like(jacobians.vector_op.x[coordinates], distance)
    far, near = (slopes_at_step(jacobians, coordinates, h) for h in (step, step / 2))
    bend = (far.right - far.left - 2 * (near.right - near.left)).abs()
    roughness = torch.maximum(bend, _SHIFT_WEIGHT * (far.central - near.central).abs())
    rough = ~(roughness <= noise_bound(_NOISE_GAIN * sigma) / distance + _SMALL_BEND * largest(far.central))
    return coordinates[rough.any(1)]


def clear_of_kinks(
    vector_op: VectorOp, distance: float, prepare: Callable[[VectorOp], Jacobians]
) -> Jacobians:
    """Returns the Jacobians at inputs nearby that all lie this far from any kink, as far as they can."""
    sigma = NoiseSource.forward(vector_op).measure().sigma
    everything = [torch.arange(b.start, b.stop, device=vector_op.device) for b in vector_op.inputs]
    suspects = everything
    for attempt in range(_ROUNDS):
        jacobians = prepare(vector_op)
        at_once = max(1, len(vector_op.x) if jacobians.is_whole else BLOCK_ENTRIES // len(vector_op.y))
        near = [
            torch.cat([_near_kinks(jacobians, rows, distance, sigma) for rows in part.split(at_once)])
            if len(part)
            else part
            for part in suspects
        ]
        moving = torch.cat(near)
        if not len(moving) and suspects is everything:
            break
        x = vector_op.x.clone()
        x[moving] += _MOVE * distance * random_signed(x, attempt)[moving]
        # Moving one input can bring another to a kink, so the last round looks at them all.
        vector_op, suspects = vector_op.moved_to(x), near if len(moving) else everything
    return jacobians
