"""What every part of the derivative probe works with: the op, the true slopes, and the allowed error."""

from __future__ import annotations

import functools

from torch import Tensor

from gradcheck_cli.checks.derivative.data import MeasureDerivative
from gradcheck_cli.checks.facts import OracleSource
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.line import Samples, SlopeGap
from gradcheck_cli.numerics.noise import ROUNDING_SIGMA, Noise, NoiseSource, output_stride
from gradcheck_cli.numerics.rerounding import gradient_rounding
from gradcheck_cli.numerics.slopes import Slopes, adaptive_slopes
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


class GradientSetup:
    """An op's backward at one set of inputs, beside the oracle: the forward whose slopes it must match."""

    def __init__(self, request: MeasureDerivative, jacobians: Jacobians) -> None:
        self.request = request
        self.jacobians, self.op = jacobians, jacobians.vector_op
        self.oracle_jacobians, self.oracle = jacobians, self.op  # until `use_oracle` gives a better one
        self.wider: OracleSource | None = None  # which float64 forward the oracle is, if not the op itself
        self.distance_moved = 0.0  # from the inputs that were drawn, relative to each one's size
        self.in_float64 = False  # the op is the float64 run of the narrower one that the user asked about
        self.arithmetic = arithmetic = request.wider_forward.arithmetic
        self.tolerance = allowed_error(arithmetic.format, request.max_error)  # relative
        # The absolute error that a subnormal factor can cause, such as a large mean's 1/n in float16.
        self.underflow = 2 * arithmetic.format.smallest * arithmetic.peak
        self.short_steps = request.point.execution.short_steps  # the op may crash far from its inputs
        # Noise is then measured close by only. Further off, the op's own round() would pass for noise.
        self.noise_nearby_only = self.short_steps or arithmetic.quantises
        self._sampled_sigma: dict[int, float] = {}

    def use_oracle(self, jacobians: Jacobians, kind: OracleSource) -> None:
        """Takes the true slopes from this float64 forward, which has far less rounding noise."""
        self.oracle_jacobians, self.oracle, self.wider = jacobians, jacobians.vector_op, kind

    def allowed(self, scale: float) -> float:
        """Returns the absolute error that is no defect among entries of this size."""
        return max(self.tolerance * scale, self.underflow)

    def rounding_of_terms(self, gradient: Tensor) -> float:
        """Returns the rounding error of the largest term dy/dx * x of one output, given its gradient.

        The terms are computed together, so the small ones may each be off by as much.
        """
        return self.arithmetic.format.typical_error * largest(gradient * self.op.unit)

    @functools.cached_property
    def largest_residue(self) -> float:
        """The most that an iterative solver or an accumulator may leave in a dy/dx * x that should be zero.

        It is `max_error` times the smaller of the typical such term and the typical output, so that neither a
        few huge slopes nor an offset in the outputs can raise it.
        """
        max_error, output = self.request.max_error, typical(self.op.y)
        terms = (self.op.gradient(random_signed(self.op.y, 0)) * self.op.unit).abs_()
        return max_error * min(output, typical(terms[terms > max_error * output]))

    def is_residue(self, analytic: float, slope: float, bar: float, unit: float = 1.0) -> bool:
        """Whether the true slope is zero within its error bar, and the backward's value is harmlessly small.

        Relative to zero any error is huge, but a solver that stops at 1e-9 has no bug.
        """
        is_zero = abs(slope) <= NOISE_MARGIN * bar + BEYOND_ROUNDING * abs(analytic)
        return is_zero and (abs(analytic) + abs(slope)) * unit <= self.largest_residue

    def is_all_residue(self, index: int, largest_entry: float) -> bool:
        """Whether even the largest entry of this input is small enough to be what a solver left of a zero."""
        return largest_entry * typical(self.op.unit[self.op.inputs[index].span]) <= self.largest_residue

    @functools.cached_property
    def is_only_rounding(self) -> list[bool]:
        """For each input, whether its gradient is zero but for rounding, as a bias before a norm has it."""
        measured = gradient_rounding(self.op, random_signed(self.op.y, 2), tries=3)
        return [size <= noise_bound(noise) for size, noise in measured]

    def format_to_allow_for(self, error: float, scale: float) -> Format:
        """Returns the floating-point format whose rounding this error must exceed to count as a defect.

        A kernel's backward may compute in fewer bits than its forward. Measuring that takes many calls, so it
        is done only for an error that is small enough to be rounding.
        """
        return self.backward_format if error < BEYOND_ROUNDING * scale else self.arithmetic.format

    @functools.cached_property
    def backward_format(self) -> Format:
        """The narrowest floating-point format in the backward, as the noise in its results shows it."""
        known = self.arithmetic.format
        if known.is_narrow:
            return known
        return NoiseSource.backward(self.op).narrowest_format(known, short_steps=self.noise_nearby_only)

    @functools.cached_property
    def sigma(self) -> Tensor:
        """The standard deviation of the rounding noise in each of the oracle's outputs."""
        return self._with_unseen_rounding(self.oracle_jacobians.noise(short_steps=self.noise_nearby_only))

    @property
    def has_many_outputs(self) -> bool:
        """Whether one output's noise is much quicker to measure than that of them all."""
        return output_stride(self.oracle) > 1

    def sigma_at(self, output: int) -> float:
        """Returns the standard deviation of one output's rounding noise.

        Most proofs ask for one output only. So for an op with many, the first request measures every n-th
        output, this one included, and a request for another measures them all.
        """
        all_is_measured = "sigma" in vars(self)  # where cached_property keeps it
        if self.has_many_outputs and not self._sampled_sigma and not all_is_measured:
            stride = output_stride(self.oracle)
            source = NoiseSource.forward(self.oracle, slice(output % stride, None, stride))
            sample = self._with_unseen_rounding(source.measure(short_steps=self.noise_nearby_only))
            self._sampled_sigma[output] = float(sample[output // stride])
        return self._sampled_sigma[output] if output in self._sampled_sigma else float(self.sigma[output])

    def _with_unseen_rounding(self, noise: Noise) -> Tensor:
        """Returns the measured noise, raised to one rounding of any narrower format that the op uses inside.

        A float32 op that casts to bfloat16 is constant between two bfloat16 numbers. If all the points that
        noise was measured at lay between the same two, the output looked exact though it is not.
        """
        has_cast = self.arithmetic.how == "cast" and self.wider != "reference"
        inner = coarsest(noise.apparent_format(), self.arithmetic.format if has_cast else FLOAT64)
        if inner.eps <= self.oracle.format.eps or not (self.noise_nearby_only or inner.is_narrow):
            return noise.sigma
        may_look_exact = noise.is_unmoved | self.noise_nearby_only
        return noise.sigma.maximum(noise.magnitude * inner.eps * ROUNDING_SIGMA * may_look_exact)

    def slopes(self, coordinates: Tensor, scale: Tensor | float, output: int | None = None) -> Slopes:
        """Returns the finite-difference slopes of all outputs, or of one, in these input elements.

        The search for each one's best step ends once its error bar is negligible for entries of this scale.
        """
        outputs = slice(None) if output is None else slice(output, output + 1)
        sigma = self.sigma if output is None else self.op.y.new_tensor([self.sigma_at(output)])
        enough = NEGLIGIBLE * self.tolerance * scale
        return adaptive_slopes(
            self.oracle_jacobians, coordinates, sigma, enough, outputs, short_steps=self.short_steps
        )

    def gap_along(self, samples: Samples, sigma: float) -> SlopeGap:
        """Returns the forward's slope minus the backward's over these samples of a line, with an error bar.

        A forward that mostly stands still may have lost its change in a sum near 1, as log(1 + tiny) does. It
        is then given that sum's noise, if that is more than the measured `sigma`.
        """
        if self.wider is None and samples.flatness > _MOSTLY_FLAT:
            sigma = max(sigma, self.arithmetic.format.eps * NEGLIGIBLE)
        return samples.gap_on_both_sides(sigma)
