"""One entry of the Jacobian, and its scale: the size that its error is judged relative to.

A large entry elsewhere, as a padded row has, excuses nothing. But a small entry is often what is left when
larger terms cancel, as in 1 - tanh(x)² at a large x, and it carries their rounding error. Such terms show
when the inputs are moved, for then they no longer cancel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import PRECISE_STEP
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest_ordinary, random_signed

_DIVISORS = (4, -2, 2)  # of an input: out of saturation, across zero, and off a root of the derivative
_SHRINKINGS = (4, 2, 16)  # of all inputs
_SATURATED = 2 * _DIVISORS[0]  # an entry that grows more than this in a move outgrows a logarithm's slope


class Estimate(NamedTuple):
    """A finite-difference estimate of one entry."""

    value: float
    bar: float  # its error bar
    step: float


def shrunk_inputs(op: VectorOp) -> Iterator[tuple[Tensor, float]]:
    """Yields the inputs scaled down by a few factors, each time with the factor.

    A normalisation's slopes grow as its input shrinks. Multiplying by the factor undoes that.
    """
    return ((op.x / divisor, 1 / divisor) for divisor in _SHRINKINGS)


@dataclass
class JacobianEntry:
    """dy[output] / dx[coordinate]."""

    setup: GradientSetup
    coordinate: int
    output: int

    @functools.cached_property
    def gradient(self) -> Tensor:
        """The backward's gradient of this output, in all inputs."""
        return self.setup.op.gradient_of(self.output)

    @property
    def analytic(self) -> float:
        """The entry as the backward gives it."""
        return float(self.gradient[self.coordinate])

    @property
    def unit(self) -> float:
        """The size of its input element, or of a typical one if that is larger."""
        return float(self.setup.op.unit[self.coordinate])

    def estimate(self, scale: float) -> Estimate:
        """Returns the entry by finite differences, as precisely as judging it at this scale needs."""
        where = torch.tensor([self.coordinate], device=self.setup.op.device)
        return Estimate(*map(float, self.setup.slopes(where, scale, self.output)))

    def slope_at(self, x: Tensor, step: float) -> float:
        """Returns the entry at other inputs x, by one central difference of the float64 forward."""
        below, above = x.clone(), x.clone()
        below[self.coordinate] -= step
        above[self.coordinate] += step
        values = self.setup.oracle.values
        return float(values(above)[self.output] - values(below)[self.output]) / (2 * step)

    def scale(self, least: float, most: float, enough: float = math.inf) -> float:
        """Returns the size that this entry's error is judged relative to, between `least` and `most`.

        That is the largest that the entry becomes when the inputs are moved. The search stops at `enough`.
        """
        size, wanted = max(least, self._scale_of_rounding()), min(most, enough)
        if size >= wanted:
            return min(size, most)
        could_move = False
        for analytic, slope in self._when_moved():
            size, could_move = max(size, abs(analytic), abs(slope)), True
            if size >= wanted:
                break
        if not could_move:
            # It gets the benefit of the doubt: the gradient's largest entry, ignoring outlying rows.
            op = self.setup.op
            gradient = op.gradient(random_signed(op.y, 0))
            size = max(size, largest_ordinary(gradient[op.block_of(self.coordinate).span]))
        return min(size, most)

    def is_saturated(self, slope: float, error: float) -> bool:
        """Whether an error is only the rounding of a saturated function, such as a softmax close to one-hot.

        The error must be within the output's own rounding. And at moved inputs, where the entry is far larger
        than `slope`, the backward must be right.
        """
        tolerance = self.setup.tolerance
        return error <= tolerance * self._scale_of_rounding() and any(
            abs(true) > _SATURATED * abs(slope) and abs(analytic - true) <= tolerance * abs(true)
            for analytic, true in self._when_moved()
        )

    def _scale_of_rounding(self) -> float:
        """Returns the scale at which the allowed error just covers the rounding of the output and its terms.

        Slopes from a float64 forward are more exact than a narrow backward can be. Slopes from the op's own
        forward have that rounding in their error bars already, and need no such allowance.
        """
        setup = self.setup
        if setup.wider is None:
            return 0.0
        of_output = 2 * setup.arithmetic.format.eps * abs(float(setup.op.y[self.output]))
        return max(of_output, setup.rounding_of_terms(self.gradient)) / self.unit / setup.tolerance

    def _when_moved(self) -> Iterator[tuple[float, float]]:
        """Yields the entry by the backward and by finite differences, at each moved input that the op takes.

        Without a float64 forward to take differences of, the backward's value stands for both.
        """
        op = self.setup.op
        for x, weight in () if self.setup.short_steps else self._moved_inputs():
            x = op.round(x)
            analytic = float(op.gradient_of(self.output, x)[self.coordinate])
            slope = self.slope_at(x, PRECISE_STEP * self.unit) if self.setup.wider else analytic
            if math.isfinite(analytic + slope):
                yield weight * analytic, weight * slope

    def _moved_inputs(self) -> Iterator[tuple[Tensor, float]]:
        """Yields inputs with this element moved, and then with all of them shrunk.

        Each comes with a weight for the entry there, as in `shrunk_inputs`.
        """
        op = self.setup.op
        span = op.block_of(self.coordinate).span
        value, unit = float(op.x[self.coordinate]), float(op.unit[span].min())
        for moved in (*(value / divisor for divisor in _DIVISORS), value + math.copysign(unit, value)):
            x = op.x.clone()
            x[self.coordinate] = moved
            yield x, 1.0
        yield from shrunk_inputs(op)
