"""A backward under test, beside the forward whose slopes it is held to."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.checks.arithmetic.data import Arithmetic, Witness
from gradcheck_cli.formats import FLOAT32, Format, coarsest
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.noise import Noise, backward_noise
from gradcheck_cli.ops.tensors import gap, largest, signed


@dataclass
class GradientAndTruth:
    own: Jacobians
    truth: Jacobians  # `own` itself, unless there is a witness
    witness: Witness | None
    arithmetic: Arithmetic
    max_error: float
    short_steps: bool

    @property
    def tolerance(self) -> float:
        """The relative error that is no defect."""
        return max(self.max_error, self.arithmetic.format.allowance)

    @property
    def underflow(self) -> float:
        """What a subnormal factor can lose, such as the 1/n of a large mean in float16."""
        return 2 * self.arithmetic.format.smallest * self.arithmetic.peak

    def allowed(self, scale: float) -> float:
        return max(self.tolerance * scale, self.underflow)

    @property
    def _fine(self) -> bool:
        return self.short_steps or self.arithmetic.quantises

    @property
    def own_noise(self) -> Noise:
        return self.own.noise(short_steps=self._fine)

    @property
    def sigma(self) -> Tensor:
        """The noise of each of the truth's outputs."""
        return self.truth.noise(short_steps=self._fine).sigma

    @functools.cached_property
    def backward_format(self) -> Format:
        """Native code can be narrow in its backward alone."""
        if self.arithmetic.format.eps > FLOAT32.eps:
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
        # Scaling the cotangent by no power of two changes the rounding and nothing else.
        others = [vector_op.gradient(vector_op.x, u * factor) / factor for factor in (0.7, 1.3, 0.9)]
        return [
            largest(gradient[block.span])
            <= 8 * max(largest(gap(gradient, other)[block.span]) for other in others)
            for block in vector_op.inputs
        ]
