"""A backward under test, beside the forward whose slopes it is held to."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.checks.facts import Arithmetic, Witness
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.ladder import Slopes, climb
from gradcheck_cli.numerics.noise import ROUNDING_SIGMA, Noise, backward_noise
from gradcheck_cli.ops.tensors import gap, largest, signed, typical
from gradcheck_cli.rounding.formats import FLOAT64, Format, coarsest
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    FEW,
    NEGLIGIBLE,
    REROUNDING,
    allowed_error,
    noise_bound,
)


@dataclass
class GradientAndTruth:
    own: Jacobians
    truth: Jacobians  # `own` itself, unless there is a witness
    witness: Witness | None
    arithmetic: Arithmetic
    max_error: float
    short_steps: bool
    in_float64: bool = False  # `own` is the op's float64 run, which stands in for a narrower one
    with_resolution: bool = False
    moved: float = 0.0  # from the inputs as drawn, relative to each one's size

    @property
    def tolerance(self) -> float:
        """The relative error that is no defect."""
        return allowed_error(self.arithmetic.format, self.max_error)

    @property
    def underflow(self) -> float:
        """What a subnormal factor can lose, such as the 1/n of a large mean in float16."""
        return 2 * self.arithmetic.format.smallest * self.arithmetic.peak

    def allowed(self, scale: float) -> float:
        return max(self.tolerance * scale, self.underflow)

    @functools.cached_property
    def residue(self) -> float:
        """What a solver or an accumulator may leave of a term that should be zero.

        A term is an entry times its input's size. The residue lies far below both the typical term and the
        typical output, so neither a padded row's slopes nor an offset in the outputs can raise it.
        """
        own = self.own.vector_op
        output = typical(own.y)
        terms = (own.gradient(own.x, signed(own.y, 0)) * own.unit).abs_()
        return self.max_error * min(output, typical(terms[terms > self.max_error * output]))

    def is_residue(self, given: float, true: float, bar: float) -> bool:
        """Whether the true term is as good as zero, and the backward's is a residue."""
        return (
            abs(true) <= FEW * bar + BEYOND_ROUNDING * abs(given) and abs(given) + abs(true) <= self.residue
        )

    def climb(self, coordinates: Tensor, scale: Tensor | float, outputs: slice = slice(None)) -> Slopes:
        """Returns the true slopes, with bars no narrower than entries of this size need."""
        enough = NEGLIGIBLE * self.tolerance * scale
        return climb(self.truth, coordinates, self.sigma, enough, outputs, short_steps=self.short_steps)

    @property
    def _fine(self) -> bool:
        return self.short_steps or self.arithmetic.quantises

    @property
    def own_noise(self) -> Noise:
        return self.own.noise(short_steps=self._fine)

    @functools.cached_property
    def sigma(self) -> Tensor:
        """The noise of each of the truth's outputs."""
        noise = self.truth.noise(short_steps=self._fine)
        has_cast = self.arithmetic.how == "cast" and self.witness != "reference"
        inner = coarsest(noise.apparent_format(), self.arithmetic.format if has_cast else FLOAT64)
        if inner.eps <= self.truth.vector_op.format.eps or not (self._fine or inner.is_narrow):
            return noise.sigma
        # A line may be too short to climb the stairs that narrower arithmetic makes, and then looks exact.
        may_be_on_a_stair = noise.is_unmoved | self._fine
        return noise.sigma.maximum(noise.magnitude * inner.eps * ROUNDING_SIGMA * may_be_on_a_stair)

    @functools.cached_property
    def backward_format(self) -> Format:
        """The backward's arithmetic, which in native code can be narrower than the forward's."""
        if self.arithmetic.format.is_narrow:
            return self.arithmetic.format
        return coarsest(
            self.arithmetic.format,
            backward_noise(self.own.vector_op, short_steps=self._fine).apparent_format(),
        )

    @functools.cached_property
    def vanishing(self) -> list[bool]:
        """For each input, whether its gradient is zero or nothing but the rounding of terms that cancel."""
        vector_op = self.own.vector_op
        u = signed(vector_op.y, 2)
        gradient = vector_op.gradient(vector_op.x, u)
        spans = [block.span for block in vector_op.inputs]

        def rerounded(factor: float) -> list[float]:
            other = vector_op.gradient(vector_op.x, u * factor) / factor
            return [largest(gap(gradient[span], other[span])) for span in spans]

        gaps = zip(*map(rerounded, (REROUNDING, 1 / REROUNDING, REROUNDING**2)), strict=True)
        return [
            largest(gradient[span]) <= noise_bound(max(seen)) for span, seen in zip(spans, gaps, strict=True)
        ]
