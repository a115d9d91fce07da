"""Slopes with error bars, from a ladder of steps on both sides. The backward is never consulted.

A rung's error bar covers its noise, the gap between its left and right slopes, and its change from the
rung below. Each entry takes the narrowest bar among the rungs that agree with every rung below them, so a
large step that merely looks settled is never chosen.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.rounding.tolerances import FEW, MANY, NEGLIGIBLE, error_bar

# No ratio or multiple is round, so that steps cannot keep pace with a grid inside the op.
RUNG_RATIO, _NARROW_RUNG_RATIO, _LEAST_RATIO = 2.3, 1.6, 1.51
ONE_SPACING, _FIRST_RUNG_SPACINGS = 1.01, 16.3
_SHORTEST_STEP = 1e-12  # relative; even in float64 a shorter one is all rounding
_SHORT_STEP, _LONG_STEP = 1e-3, 0.6  # relative; the second leaves a positive input positive
_MOST_RUNGS = 36


@dataclass(frozen=True)
class Slopes:
    """One row for each coordinate and one column for each output."""

    value: Tensor
    bar: Tensor
    step: Tensor


@dataclass(frozen=True)
class Rung:
    step: Tensor  # as really taken
    central: Tensor
    left: Tensor
    right: Tensor


def longest_step(vector_op: VectorOp, *, short_steps: bool) -> Tensor:
    """Returns it for each coordinate. An op's length scale may be that of its inputs, or simply 1."""
    return vector_op.unit * _SHORT_STEP if short_steps else vector_op.unit.clamp(min=1.0) * _LONG_STEP


def measure_rung(jacobians: Jacobians, coordinates: Tensor, step: Tensor, outputs: Tensor | slice) -> Rung:
    """Steps each of the coordinates, which all belong to one input, to both sides."""
    vector_op = jacobians.vector_op
    dtype = vector_op.inputs[vector_op.input_of(int(coordinates[0]))].real_dtype
    x = vector_op.x[coordinates]
    below, above = (x - step).to(dtype).double(), (x + step).to(dtype).double()
    values = jacobians.shifted(coordinates.repeat_interleave(2), torch.stack([below, above], 1).flatten())
    change = values[:, outputs].double() - vector_op.y[outputs]
    back, ahead = (x - below)[:, None], (above - x)[:, None]
    left, right = -change[0::2] / back, change[1::2] / ahead
    return Rung((back + ahead) / 2, (left * ahead + right * back) / (back + ahead), left, right)


def extrapolate(near: Rung, far: Rung, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Richardson's slope from two rungs, and a bar for its noise and for any kink between them."""
    h, k = near.step, far.step
    value = (near.central * k**2 - far.central * h**2) / (k**2 - h**2)
    bend = ((near.right - near.left) * k - (far.right - far.left) * h) / (k - h)
    return value, error_bar(sigma) / h + bend.abs() / 2


def climb(
    jacobians: Jacobians,
    coordinates: Tensor,
    sigma: Tensor,
    enough: Tensor | float,
    outputs: slice = slice(None),
    *,
    short_steps: bool,
) -> Slopes:
    """Climb until every bar is under `enough` or has stopped shrinking. `sigma` is every output's noise."""
    vector_op, sigma = jacobians.vector_op, sigma[outputs]
    floor = torch.maximum(vector_op.x.abs(), vector_op.unit / MANY)
    narrow = vector_op.format.is_narrow
    # The outputs may be narrower than the inputs, and then no rung of the inputs' own spacing moves them.
    shortest = (vector_op.format.eps / FEW if narrow else _SHORTEST_STEP) * floor
    step = torch.maximum(
        spacing(floor, vector_op.inputs) * (ONE_SPACING if narrow else _FIRST_RUNG_SPACINGS), shortest
    )[coordinates]
    longest = longest_step(vector_op, short_steps=short_steps)[coordinates]
    ratio = _NARROW_RUNG_RATIO if narrow else RUNG_RATIO
    near = measure_rung(jacobians, coordinates, step, outputs)
    best = Slopes(
        near.central.nan_to_num(0.0),
        torch.full_like(near.central, torch.inf),
        near.step.expand_as(near.central),
    )
    low, high, previous = -best.bar, best.bar, near.central
    for rung in range(_MOST_RUNGS):
        step = torch.maximum(step * ratio, near.step[:, 0] * _LEAST_RATIO)
        far = measure_rung(jacobians, coordinates, step, outputs)
        value, bar = extrapolate(near, far, sigma)
        bar = (bar + (value - previous).abs() / FEW).nan_to_num(torch.inf, torch.inf)
        low, high = torch.fmax(low, value - 2 * bar), torch.fmin(high, value + 2 * bar)
        agrees = low <= high
        better = agrees & (bar < best.bar) & ((step <= longest * ratio)[:, None] | (rung == 0))
        best = Slopes(
            value.where(better, best.value), bar.where(better, best.bar), near.step.where(better, best.step)
        )
        # Noise is the only part of a bar that a longer step can shrink.
        noise = error_bar(sigma) / near.step
        worth_climbing = (
            agrees & (noise > enough) & (NEGLIGIBLE * bar < best.bar) & (step <= longest)[:, None]
        )
        if not bool(worth_climbing.any()):
            break
        near, previous = far, value
    return best
