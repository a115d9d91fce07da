"""Measures rounding noise, after Moré and Wild's ECnoise.

High-order differences along a line cancel a smooth function and leave its noise. Narrow arithmetic inside
a wide op is a staircase that a short line never climbs, so lines of many lengths are tried. Noise is what
stays level from one length to the next; curvature and kinks grow with the length.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.numerics.series import points_at_once, values_and_gradients_at, values_at
from gradcheck_cli.numerics.vector_op import Block, VectorOp, spacing
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, signed
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from gradcheck_cli.rounding.tolerances import FEW

_POINTS = 9
_ORDER = 4
_LINES = 3
_STRIDES = (1e-7, 1e-6, 1e-5, 1e-4, 7e-4, 4e-3)  # relative to each coordinate's unit
_LONGEST_SHORT_STRIDE = 1e-5
_SAMPLE = 4096  # outputs
_MOST_FOLLOWED = 2**17  # entries of one gradient
_NOISY_QUANTILE = 0.8  # narrow arithmetic shows in many outputs, and cancellation in a few
_LEAST_NOISE = 1 / 32  # of a format's eps: one rounding, against a magnitude that counts the slope too
# Each narrower format makes one steep rise. After this many, what levels off is a pole or a saturation.
_RISES_OF_A_CURVE = 3
ROUNDING_SIGMA = 1 / math.sqrt(12)  # of one rounding, in spacings
# A staircase coarser than bfloat16's is the op's own doing, such as quantisation, and not rounding.
_COARSEST_ROUNDING = BFLOAT16.eps / 2


@dataclass(frozen=True)
class Noise:
    sigma: Tensor  # for each output
    magnitude: Tensor  # of the numbers that each output is made from, as far as that shows from outside
    is_unmoved: Tensor  # by the shortest lines

    def apparent_format(self) -> Format:
        """Returns the arithmetic that would make this much noise."""
        moving = self.magnitude > 0
        if not bool(moving.any()):
            return FLOAT64
        relative = (self.sigma[moving] / self.magnitude[moving]).nan_to_num(0.0, 0.0)
        level = float(relative[:: max(1, len(relative) // _SAMPLE)].quantile(_NOISY_QUANTILE))
        return next((f for f in (BFLOAT16, FLOAT16, FLOAT32) if level > _LEAST_NOISE * f.eps), FLOAT64)


class _Line(NamedTuple):
    stride: float
    seed: int  # of its direction
    away: int  # strides from x to its first point


def _along_lines(
    function: Callable[[Tensor], Tensor], vector_op: VectorOp, lines: Sequence[_Line]
) -> tuple[Tensor, Tensor]:
    """Returns, for each line, each output's noise and its change per unit of relative displacement."""
    x, unit = vector_op.x, vector_op.unit
    stride, away = x.new_tensor([(line.stride, line.away) for line in lines]).T[:, :, None]
    # Whole multiples of the spacing keep the points evenly spaced once they are rounded.
    grid = spacing(x.abs() + (_POINTS + _LINES + 1) * LARGEST_SIGNED * stride * unit, vector_op.inputs)
    grid = grid.nan_to_num_(1.0, 1.0)  # an infinite input, such as a masked logit, stays as it is
    step = torch.stack([signed(x, line.seed) for line in lines])
    step.mul_(stride).mul_(unit).div_(grid).round_().mul_(grid)
    # Beside x rather than through it, since x itself may sit on a kink.
    start = (x / grid).round_().mul_(grid).add_(away * step)
    del grid
    # Differences are taken as the values come, so that a large op's outputs are never all held.
    latest: list[Tensor] = []
    squares = x.new_zeros(())
    first = function(start)
    for k in range(_POINTS):
        column = [function(torch.add(start, step, alpha=k)) if k else first]
        for earlier in latest[:_ORDER]:
            column.append(column[-1] - earlier)
        latest = column
        squares = torch.addcmul(squares, latest[-1], latest[-1]) if k >= _ORDER else squares
    noise = squares.div_((_POINTS - _ORDER) * math.comb(2 * _ORDER, _ORDER)).sqrt_()
    return noise, (latest[0] - first).abs_().div_((_POINTS - 1) * stride)


def _at_each_stride(
    function: Callable[[Tensor], Tensor], vector_op: VectorOp, strides: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the median noise and the mean slope of each stride's lines."""
    # Every stride takes the same directions, so that curvature grows steadily from one to the next.
    lines = [_Line(stride, line, 1 + line) for stride in strides for line in range(_LINES)]
    count = points_at_once(vector_op)
    measured = (
        pair
        for first in range(0, len(lines), count)
        for pair in zip(*_along_lines(function, vector_op, lines[first : first + count]), strict=True)
    )
    for _ in strides:
        noises, slopes = map(torch.stack, zip(*itertools.islice(measured, _LINES), strict=True))
        level, slope = noises.nanmedian(0).values, slopes.nanmean(0)
        del noises, slopes
        yield level.nan_to_num_(0.0, 0.0), slope.nan_to_num_(0.0, 0.0)


def measure_noise(
    function: Callable[[Tensor], Tensor],
    vector_op: VectorOp,
    base: Tensor,
    spacings: Tensor,
    *,
    short_steps: bool,
) -> Noise:
    """Measures `function`, which takes a point in each row, and gives `base` at x, rounded to `spacings`."""
    finest = vector_op.format.typical_loss
    strides = [
        finest,
        *(s for s in _STRIDES if s > 2 * finest and not (short_steps and s > _LONGEST_SHORT_STRIDE)),
    ]
    levels, slopes = zip(*_at_each_stride(function, vector_op, strides), strict=True)
    magnitude = base.abs() + slopes[-1]
    sigma = torch.maximum(levels[0], spacings * ROUNDING_SIGMA)
    rises = torch.zeros_like(sigma)  # in a row
    for (short, finer), (long, coarser) in itertools.pairwise(zip(strides, levels, strict=True)):
        high, low = torch.maximum(finer, coarser), torch.minimum(finer, coarser)
        curved = rises >= _RISES_OF_A_CURVE
        level = (high <= FEW * low) & (low <= _COARSEST_ROUNDING * magnitude) & ~curved
        sigma = torch.where(level, torch.maximum(sigma, high), sigma)
        rises = (rises + 1) * (curved | (coarser > finer * (long / short) ** (_ORDER / 2)) & (finer > 0))
    return Noise(sigma, magnitude, slopes[0] == 0)


def forward_noise(vector_op: VectorOp, *, short_steps: bool = False) -> Noise:
    y, values = vector_op.y, partial(values_at, vector_op)
    return measure_noise(values, vector_op, y, spacing(y, vector_op.outputs), short_steps=short_steps)


def _followed(gradient: Tensor, block: Block) -> Tensor:
    """Returns an input's coordinates, or of a large one an even sample and those with the largest slopes."""
    if block.size <= _MOST_FOLLOWED:
        return torch.arange(block.start, block.stop, device=gradient.device)
    sizes = gradient[block.span].abs()
    spread = sizes.nonzero()[:, 0]
    spread = spread[:: len(spread) // _MOST_FOLLOWED | 1]  # an odd stride visits every column
    chosen: Tensor = torch.cat([spread, sizes.topk(_SAMPLE).indices]).unique()
    return chosen + block.start


def backward_noise(vector_op: VectorOp, *, short_steps: bool = False) -> Noise:
    """Measures a sample of a large gradient and leaves the rest at zero, since it holds two dozen copies."""
    u = signed(vector_op.y, 1)
    base = vector_op.gradient(vector_op.x, u)
    followed = torch.cat([_followed(base, block) for block in vector_op.inputs])
    base, spacings = base[followed], spacing(base, vector_op.inputs)[followed]

    def gradients(points: Tensor) -> Tensor:
        return values_and_gradients_at(vector_op, points, u)[1][:, followed]

    noise = measure_noise(gradients, vector_op, base, spacings, short_steps=short_steps)
    return Noise(
        *(
            part.new_zeros(len(vector_op.x)).index_copy_(0, followed, part)
            for part in (noise.sigma, noise.magnitude, noise.is_unmoved)
        )
    )
