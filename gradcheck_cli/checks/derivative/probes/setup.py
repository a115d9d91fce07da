"""What every part of the derivative probe works with: the op, its oracle, and how much error is allowed."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from torch import Tensor

from gradcheck_cli.checks.facts import Arithmetic, Witness
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.line import Samples, SlopeGap
from gradcheck_cli.numerics.noise import ROUNDING_SIGMA, Noise, NoiseSource, output_stride
from gradcheck_cli.numerics.rerounding import backward_rounding
from gradcheck_cli.numerics.slopes import Slopes, adaptive_slopes
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest, random_signed, typical
from gradcheck_cli.rounding.formats import FLOAT64, Format, coarsest
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    NEGLIGIBLE,
    NOISE_MARGIN,
    allowed_error,
    noise_bound,
)

_MOSTLY_FLAT = 0.5  # the share of a line's steps over which the output stays the same


@dataclass
class GradientSetup:
    """An op's backward at one set of inputs, beside the forward whose slopes it must match."""

    jacobians: Jacobians  # of the op under test
    oracle_jacobians: Jacobians  # the same object, unless there is a wider forward
    wider: Witness | None  # which float64 forward the oracle is
    arithmetic: Arithmetic
    max_error: float
    short_steps: bool  # stay close to the inputs, since the op may crash outside its domain
    in_float64: bool = False  # the op under test is the float64 run of a narrower one
    with_resolution: bool = False  # also measure how small an error would have been found
    moved: float = 0.0  # how far these inputs lie from those that were drawn, relative to each one's size
    _sigmas: dict[int, float] = field(default_factory=dict, init=False)

    @property
    def op(self) -> VectorOp:
        return self.jacobians.vector_op

    @property
    def oracle(self) -> VectorOp:
        return self.oracle_jacobians.vector_op

    @property
    def tolerance(self) -> float:
        """The relative error that is no defect."""
        return allowed_error(self.arithmetic.format, self.max_error)

    @property
    def underflow(self) -> float:
        """The absolute error that a subnormal factor can cause, such as a large mean's 1/n in float16."""
        return 2 * self.arithmetic.format.smallest * self.arithmetic.peak

    def allowed(self, size: float) -> float:
        """Returns the absolute error that is no defect among entries of this size."""
        return max(self.tolerance * size, self.underflow)

    def rounding_of_terms(self, row: Tensor) -> float:
        """Returns the rounding error of an output's largest term, which any of its other terms may carry.

        `row` is that output's gradient. A term is an entry times its input's size.
        """
        return self.arithmetic.format.typical_loss * largest(row * self.op.unit)

    @functools.cached_property
    def residue(self) -> float:
        """The most that a solver or an accumulator may leave of a term that should be zero.

        It lies far below both the typical term and the typical output, so neither a few huge slopes nor an
        offset in the outputs can raise it.
        """
        output = typical(self.op.y)
        terms = (self.op.gradient(random_signed(self.op.y, 0)) * self.op.unit).abs_()
        return self.max_error * min(output, typical(terms[terms > self.max_error * output]))

    def is_residue(self, analytic: float, slope: float, bar: float, unit: float = 1.0) -> bool:
        """Whether the slope is zero within its bar, and the backward's value is too small to matter."""
        is_zero = abs(slope) <= NOISE_MARGIN * bar + BEYOND_ROUNDING * abs(analytic)
        return is_zero and (abs(analytic) + abs(slope)) * unit <= self.residue

    def is_all_residue(self, index: int, scale: float) -> bool:
        """Whether even the largest entry of an input, which is `scale`, is no more than a residue."""
        return scale * typical(self.op.unit[self.op.inputs[index].span]) <= self.residue

    @functools.cached_property
    def vanishes(self) -> list[bool]:
        """For each input, whether its gradient is zero, or only the rounding left by terms that cancel."""
        u, sizes = random_signed(self.op.y, 2), [block.size for block in self.op.inputs]
        gradients = self.op.gradient(u).split(sizes)
        noises = backward_rounding(gradients, lambda factor: self.op.gradient(factor * u).split(sizes), 3)
        return [largest(g) <= noise_bound(noise.size) for g, noise in zip(gradients, noises, strict=True)]

    def format_behind(self, error: float, size: float) -> Format:
        """Returns the arithmetic whose rounding an error among entries of this size must exceed.

        A native backward may be narrower than its forward. That is measured only if it could be the cause.
        """
        return self.backward_format if error < BEYOND_ROUNDING * size else self.arithmetic.format

    @functools.cached_property
    def backward_format(self) -> Format:
        """The narrowest arithmetic in the backward, as its noise shows it."""
        known = self.arithmetic.format
        if known.is_narrow:
            return known
        return NoiseSource.backward(self.op).narrowest_format(known, short_steps=self.measures_noise_nearby)

    @property
    def measures_noise_nearby(self) -> bool:
        """Whether to measure noise close by only. Further off, a quantiser's steps would pass for noise."""
        return self.short_steps or self.arithmetic.quantises

    @functools.cached_property
    def sigma(self) -> Tensor:
        """The rounding noise of each of the oracle's outputs."""
        return self._with_hidden_rounding(self.oracle_jacobians.noise(short_steps=self.measures_noise_nearby))

    @property
    def has_many_outputs(self) -> bool:
        """Whether one output's noise is much quicker to measure than that of them all."""
        return output_stride(self.oracle) > 1

    def sigma_at(self, output: int) -> float:
        """Returns one output's rounding noise.

        Most proofs ask for one output only. So for an op with many, the first request measures every n-th
        output, this one included, and a request for another measures them all.
        """
        all_is_measured = "sigma" in vars(self)  # where cached_property keeps it
        if self.has_many_outputs and not self._sigmas and not all_is_measured:
            stride = output_stride(self.oracle)
            source = NoiseSource.forward(self.oracle, slice(output % stride, None, stride))
            sample = self._with_hidden_rounding(source.measure(short_steps=self.measures_noise_nearby))
            self._sigmas[output] = float(sample[output // stride])
        return self._sigmas[output] if output in self._sigmas else float(self.sigma[output])

    def _with_hidden_rounding(self, noise: Noise) -> Tensor:
        """Returns the measured sigma, raised where narrow arithmetic inside the op may have gone unseen.

        Such arithmetic makes the forward a staircase, and a line that stays on one stair looks exact.
        """
        has_cast = self.arithmetic.how == "cast" and self.wider != "reference"
        inner = coarsest(noise.apparent_format(), self.arithmetic.format if has_cast else FLOAT64)
        if inner.eps <= self.oracle.format.eps or not (self.measures_noise_nearby or inner.is_narrow):
            return noise.sigma
        may_be_on_a_stair = noise.is_unmoved | self.measures_noise_nearby
        return noise.sigma.maximum(noise.magnitude * inner.eps * ROUNDING_SIGMA * may_be_on_a_stair)

    def slopes(self, coordinates: Tensor, size: Tensor | float, output: int | None = None) -> Slopes:
        """Returns the true slopes of all outputs or of one, as precisely as entries of this size need."""
        outputs = slice(None) if output is None else slice(output, output + 1)
        sigma = self.sigma if output is None else self.op.y.new_tensor([self.sigma_at(output)])
        enough = NEGLIGIBLE * self.tolerance * size
        return adaptive_slopes(
            self.oracle_jacobians, coordinates, sigma, enough, outputs, short_steps=self.short_steps
        )

    def gap_along(self, samples: Samples, sigma: float) -> SlopeGap:
        """Returns how far the backward is from the slope on both sides of a line, allowing for stairs."""
        if self.wider is None and samples.flatness > _MOSTLY_FLAT:
            # A small output may be what is left of a sum near 1, as in log(1 + tiny).
            sigma = max(sigma, self.arithmetic.format.eps * NEGLIGIBLE)
        return samples.gap_on_both_sides(sigma)
