"""Measures rounding noise, after Moré and Wild's ECnoise.

High-order differences along a line cancel a smooth function and leave its noise. Narrow arithmetic inside
a wide op is a staircase that a short line never climbs, so lines of many lengths are tried. Noise is what
stays level from one length to the next; curvature and kinks grow with the length.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.vector_op import Block, VectorOp, spacing
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, random_signed
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, coarsest
from gradcheck_cli.rounding.tolerances import NOISE_MARGIN

_POINTS = 9
_ORDER = 4
_LINES = 3
_STRIDES = (1e-7, 1e-6, 1e-5, 1e-4, 7e-4, 4e-3)  # relative to each coordinate's unit
_LONGEST_SHORT_STRIDE = 1e-5
_SAMPLE = 4096  # outputs
_MOST_FOLLOWED = 2**17  # entries of the outputs, or of one gradient
_NOISY_QUANTILE = 0.8  # narrow arithmetic shows in many outputs, and cancellation in a few
_LEAST_NOISE = 1 / 32  # of a format's eps: one rounding, against a magnitude that counts the slope too
# Each narrower format makes one steep rise. After this many, what levels off is a pole or a saturation.
_RISES_OF_A_CURVE = 3
ROUNDING_SIGMA = 1 / math.sqrt(12)  # of one rounding, in spacings
# A staircase coarser than bfloat16's is the op's own doing, such as quantisation, and not rounding.
_COARSEST_ROUNDING = BFLOAT16.eps / 2


@dataclass(frozen=True)
class Noise:
    sigma: Tensor  # the standard deviation of each value's rounding error
    magnitude: Tensor  # of the numbers that each value is made from, as far as that shows from outside
    is_unmoved: Tensor  # by the shortest lines

    def apparent_format(self) -> Format:
        """Returns the arithmetic that would make this much noise."""
        moving = self.magnitude > 0
        if not bool(moving.any()):
            return FLOAT64
        relative = (self.sigma[moving] / self.magnitude[moving]).nan_to_num(0.0, 0.0)
        level = float(relative[:: max(1, len(relative) // _SAMPLE)].quantile(_NOISY_QUANTILE))
        return next((f for f in (BFLOAT16, FLOAT16, FLOAT32) if level > _LEAST_NOISE * f.eps), FLOAT64)


@dataclass(frozen=True)
class NoiseSource:
    """Some of the op's outputs or gradients, as a function of its inputs."""

    op: VectorOp
    function: Callable[[Tensor], Tensor]  # of x; it returns a new tensor
    base: Tensor  # its values at the op's own inputs
    spacings: Tensor  # of the numbers in which it returns those
    followed: Tensor | slice  # which of all outputs or gradient entries they are

    @classmethod
    def forward(cls, op: VectorOp, outputs: slice = slice(None)) -> NoiseSource:
        return cls(
            op, lambda x: op.values(x)[outputs].contiguous(), op.y[outputs], op.y_spacing[outputs], outputs
        )

    @classmethod
    def sampled(cls, op: VectorOp) -> NoiseSource:
        """Follows enough of the outputs to tell the forward's arithmetic."""
        return cls.forward(op, slice(None, None, output_stride(op)))

    @classmethod
    def backward(cls, op: VectorOp) -> NoiseSource:
        """Follows only a sample of a large gradient, since measuring holds two dozen copies."""
        u = random_signed(op.y, 1)
        base = op.gradient(u)
        followed = torch.cat([_sample_of_gradient(base, block) for block in op.inputs])
        spacings = spacing(base, op.inputs)[followed]
        return cls(op, lambda x: op.gradient(u, x)[followed], base[followed], spacings, followed)

    def _along_line(self, stride: float, line: int) -> tuple[Tensor, Tensor]:
        """Returns each value's noise on one line of evenly spaced points, and its slope along that line.

        A line has the same direction at every stride, so that curvature grows steadily from one to the next.
        """
        x, unit = self.op.x, self.op.unit
        # Whole multiples of the spacing keep the points evenly spaced once they are rounded.
        grid = spacing(x.abs() + (_POINTS + _LINES + 1) * LARGEST_SIGNED * stride * unit, self.op.inputs)
        grid = grid.nan_to_num_(1.0, 1.0)  # an infinite input, such as a masked logit, stays as it is
        step = random_signed(x, line).mul_(stride).mul_(unit).div_(grid).round_().mul_(grid)
        # Beside x rather than through it, since x itself may sit on a kink.
        point = (x / grid).round_().mul_(grid).add_(step, alpha=1 + line)
        del grid
        # Differences are taken as the values come, so that a large op's outputs are never all held.
        first = self.function(point)
        latest, squares = [first.clone()], torch.zeros_like(first)  # the last difference of each order
        for k in range(1, _POINTS):
            column = [self.function(point.add_(step))]
            for earlier in latest[:_ORDER]:
                column.append(torch.sub(column[-1], earlier, out=earlier))
            latest = column
            if k >= _ORDER:
                squares.addcmul_(latest[-1], latest[-1])
        noise = squares.div_((_POINTS - _ORDER) * math.comb(2 * _ORDER, _ORDER)).sqrt_()
        return noise, first.sub_(latest[0]).abs_().div_((_POINTS - 1) * stride)

    def _at_stride(self, stride: float, lines: int = _LINES) -> tuple[Tensor, Tensor]:
        """Returns each value's median noise and mean slope over a few lines."""
        noises, slopes = map(
            torch.stack, zip(*(self._along_line(stride, k) for k in range(lines)), strict=True)
        )
        return noises.nanmedian(0).values.nan_to_num_(0.0, 0.0), slopes.nanmean(0).nan_to_num_(0.0, 0.0)

    def _strides(self, short_steps: bool) -> list[float]:
        finest, longest = self.op.format.typical_error, _LONGEST_SHORT_STRIDE if short_steps else math.inf
        return [finest, *(stride for stride in _STRIDES if 2 * finest < stride <= longest)]

    def measure(self, *, short_steps: bool = False) -> Noise:
        """Returns each value's noise: the highest level at which two neighbouring strides agree."""
        strides = self._strides(short_steps)
        levels, slopes = zip(*map(self._at_stride, strides), strict=True)
        magnitude = self.base.abs() + slopes[-1]
        sigma = torch.maximum(levels[0], self.spacings * ROUNDING_SIGMA)
        rises = torch.zeros_like(sigma)  # in a row
        for (short, finer), (long, coarser) in itertools.pairwise(zip(strides, levels, strict=True)):
            high, low = torch.maximum(finer, coarser), torch.minimum(finer, coarser)
            curved = rises >= _RISES_OF_A_CURVE
            level = (high <= NOISE_MARGIN * low) & (low <= _COARSEST_ROUNDING * magnitude) & ~curved
            sigma = torch.where(level, torch.maximum(sigma, high), sigma)
            rises = (rises + 1) * (curved | (coarser > finer * (long / short) ** (_ORDER / 2)) & (finer > 0))
        return Noise(sigma, magnitude, slopes[0] == 0)

    def is_surely_within(self, rounding: Format, *, short_steps: bool = False) -> bool:
        """Whether a quick bound shows that its arithmetic is no narrower than this format.

        The longest lines climb every staircase that the others do, and the shortest see what lies close by.
        Curvature counts as noise here, so False only means that `measure` must tell.
        """
        strides = self._strides(short_steps)
        count = 1 if len(self.base) >= _SAMPLE else _LINES  # many values average out one line's luck
        (near, _), (far, slope) = self._at_stride(strides[0], count), self._at_stride(strides[-1], count)
        most = torch.maximum(near, far).maximum(self.spacings * ROUNDING_SIGMA)
        bound = Noise(NOISE_MARGIN * most, self.base.abs() + slope, slope == 0)
        return bound.apparent_format().eps <= rounding.eps

    def narrowest_format(self, known: Format, *, short_steps: bool = False) -> Format:
        """Returns the arithmetic that its noise shows, if that is narrower than `known`, or else `known`."""
        if self.is_surely_within(known, short_steps=short_steps):
            return known
        return coarsest(known, self.measure(short_steps=short_steps).apparent_format())


def output_stride(op: VectorOp) -> int:
    """Returns the stride of a sample of the outputs. It is odd, and so visits every column."""
    return len(op.y) // _MOST_FOLLOWED | 1


def _sample_of_gradient(gradient: Tensor, block: Block) -> Tensor:
    """Returns an input's coordinates, or of a large one an even sample and those with the largest slopes."""
    if block.size <= _MOST_FOLLOWED:
        return torch.arange(block.start, block.stop, device=gradient.device)
    sizes = gradient[block.span].abs()
    spread = sizes.nonzero()[:, 0]
    spread = spread[:: len(spread) // _MOST_FOLLOWED | 1]
    chosen: Tensor = torch.cat([spread, sizes.topk(_SAMPLE).indices]).unique()
    return chosen + block.start
