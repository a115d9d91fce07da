"""Finite-difference slopes with error bars, at the step that suits each Jacobian entry.

Steps grow from the shortest that moves the input. A step's error bar covers its noise, the gap between its
left and right slopes, and its change from the step before. Each entry takes the narrowest bar among the steps
that agree with every shorter one, so a long step that merely looks settled is never chosen. The backward is
never consulted.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.vector_op import spacing
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE, error_bar

# No ratio or multiple is round, so that steps cannot keep pace with a grid inside the op.
STEP_RATIO, _NARROW_STEP_RATIO, _LEAST_RATIO = 2.3, 1.6, 1.51
ONE_SPACING, _FIRST_STEP_SPACINGS = 1.01, 16.3
_SHORTEST_STEP = 1e-12  # relative; even in float64 a shorter one is all rounding
_SHORTEST_IN_16_BITS = 1 / 4  # of the format's eps: a shorter step moves no output of the same size
_LEAST_SIZE = 0.01  # of its tensor's typical size; an element near zero is stepped as if it had this
_CHANGE_WEIGHT = 1 / 4  # of a slope's change from the step before, which overstates its truncation error


class Slopes(NamedTuple):
    """Each has one row for each input element and one column for each output."""

    value: Tensor
    bar: Tensor  # the error bar on each
    step: Tensor


class SlopesAtStep(NamedTuple):
    """Central and one-sided differences, with a row for each input element."""

    step: Tensor  # as really taken, once rounded
    central: Tensor
    left: Tensor
    right: Tensor


def slopes_at_step(
    jacobians: Jacobians, coordinates: Tensor, step: Tensor, outputs: slice = slice(None)
) -> SlopesAtStep:
    """Steps each of the coordinates, which all belong to one input, to both sides."""
    op = jacobians.vector_op
    x, dtype = op.x[coordinates], op.block_of(int(coordinates[0])).real_dtype
    below, above = (x - step).to(dtype).double(), (x + step).to(dtype).double()
    values = jacobians.shifted(coordinates.repeat_interleave(2), torch.stack([below, above], 1).flatten())
    change = values[:, outputs].double() - op.y[outputs]
    back, ahead = (x - below)[:, None], (above - x)[:, None]
    left, right = -change[0::2] / back, change[1::2] / ahead
    return SlopesAtStep((back + ahead) / 2, (left * ahead + right * back) / (back + ahead), left, right)


def _extrapolate(near: SlopesAtStep, far: SlopesAtStep, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns Richardson's slope from two steps, and a bar for its noise and for any kink between them."""
    h, k = near.step, far.step
    value = (near.central * k**2 - far.central * h**2) / (k**2 - h**2)
    bend = ((near.right - near.left) * k - (far.right - far.left) * h) / (k - h)
    return value, error_bar(sigma) / h + bend.abs() / 2


def adaptive_slopes(
    jacobians: Jacobians,
    coordinates: Tensor,
    sigma: Tensor,
    enough: Tensor | float,
    outputs: slice = slice(None),
    *,
    short_steps: bool,
) -> Slopes:
    """Lengthens the step until every bar is under `enough` or stops shrinking.

    `sigma` is the rounding noise of these outputs.
    """
    op = jacobians.vector_op
    size, narrow = torch.maximum(op.x.abs(), _LEAST_SIZE * op.unit), op.format.is_narrow
    # The outputs may be narrower than the inputs, and then no step of the inputs' own spacing moves them.
    shortest = (_SHORTEST_IN_16_BITS * op.format.eps if narrow else _SHORTEST_STEP) * size[coordinates]
    step = spacing(size, op.inputs)[coordinates] * (ONE_SPACING if narrow else _FIRST_STEP_SPACINGS)
    step, longest = step.maximum(shortest), op.longest_step(coordinates, short_steps=short_steps)
    ratio = _NARROW_STEP_RATIO if narrow else STEP_RATIO
    near = slopes_at_step(jacobians, coordinates, step, outputs)
    unknown = torch.full_like(near.central, torch.inf)
    best = Slopes(near.central.nan_to_num(0.0), unknown, near.step.expand_as(unknown))
    low, high, previous = -unknown, unknown, near.central
    for count in itertools.count():  # the step grows geometrically, and so passes `longest`
        step = torch.maximum(step * ratio, near.step[:, 0] * _LEAST_RATIO)
        far = slopes_at_step(jacobians, coordinates, step, outputs)
        value, bar = _extrapolate(near, far, sigma)
        bar = (bar + _CHANGE_WEIGHT * (value - previous).abs()).nan_to_num(torch.inf, torch.inf)
        low, high = torch.fmax(low, value - 2 * bar), torch.fmin(high, value + 2 * bar)
        agrees = low <= high
        better = agrees & (bar < best.bar) & ((step <= longest * ratio)[:, None] | (count == 0))
        best = Slopes(
            value.where(better, best.value), bar.where(better, best.bar), near.step.where(better, best.step)
        )
        # Noise is the only part of a bar that a longer step can shrink.
        is_noisy = error_bar(sigma) / near.step > enough
        if not (agrees & is_noisy & (NEGLIGIBLE * bar < best.bar) & (step <= longest)[:, None]).any():
            break
        near, previous = far, value
    return best
