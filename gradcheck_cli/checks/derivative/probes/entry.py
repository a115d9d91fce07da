"""One entry of the Jacobian, and the size of the entries around it, against which its error is judged.

A large entry elsewhere, as a padded row has, excuses nothing. But a small entry is often what is left of
larger terms, as in a saturated tanh, and carries their rounding. Those terms show when the inputs are moved.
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
from gradcheck_cli.numerics.series import values_at
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest_ordinary, random_signed

_DIVISORS = (4, -2, 2)  # of an input: out of saturation, across zero, and off a root of the derivative
_SHRINKINGS = (4, 2, 16)  # of all inputs
_SATURATED = 2 * _DIVISORS[0]  # an entry that grows more than this in a move outgrows a logarithm's slope


class EntrySlope(NamedTuple):
    """A finite-difference estimate of one entry."""

    value: float
    bar: float
    step: float


def shrunk_inputs(op: VectorOp) -> Iterator[tuple[Tensor, float]]:
    """Yields the inputs scaled down, each time with a weight that undoes the growth of a norm's slopes."""
    return ((op.x / divisor, 1 / divisor) for divisor in _SHRINKINGS)


@dataclass
class JacobianEntry:
    setup: GradientSetup
    coordinate: int
    output: int

    @functools.cached_property
    def row(self) -> Tensor:
        """The backward's gradient of this output."""
        return self.setup.op.gradient_of(self.output)

    @property
    def analytic(self) -> float:
        return float(self.row[self.coordinate])

    @property
    def unit(self) -> float:
        return float(self.setup.op.unit[self.coordinate])

    def slope(self, size: float) -> EntrySlope:
        """Returns its true value, as precisely as judging it among entries of this size needs."""
        where = torch.tensor([self.coordinate], device=self.setup.op.device)
        found = self.setup.slopes(where, size, self.output)
        return EntrySlope(float(found.value), float(found.bar), float(found.step))

    def slope_at(self, x: Tensor, step: float) -> float:
        """Returns its central difference at other inputs. The oracle must be in float64."""
        ends = x.repeat(2, 1)
        ends[:, self.coordinate] += x.new_tensor([-step, step])
        below, above = values_at(self.setup.oracle, ends)[:, self.output].tolist()
        return float(above - below) / (2 * step)

    def size_around(self, least: float, most: float, enough: float = math.inf) -> float:
        """Returns the size against which its error is judged: the largest that it reaches nearby.

        `least` is the size that its row and its column both reach, and `most` the input's largest entry. The
        search stops once it has found `enough`.
        """
        size, wanted = max(least, self._size_of_rounding()), min(most, enough)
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
            size = max(
                size, largest_ordinary(op.gradient(random_signed(op.y, 0))[op.block_of(self.coordinate).span])
            )
        return min(size, most)

    def is_saturated(self, slope: float, error: float) -> bool:
        """Whether an error is within the output's rounding, and is gone where the entry is far larger.

        In a narrow dtype a whole input can be saturated, so that even its largest entry is mostly rounding.
        """
        tolerance = self.setup.tolerance
        return error <= tolerance * self._size_of_rounding() and any(
            abs(there) > _SATURATED * abs(slope) and abs(analytic - there) <= tolerance * abs(there)
            for analytic, there in self._when_moved()
        )

    def _size_of_rounding(self) -> float:
        """Returns the size whose allowed error just covers the rounding of the output and its terms."""
        setup = self.setup
        if setup.wider is None:
            return 0.0  # the forward's own noise then covers that
        of_output = 2 * setup.arithmetic.format.eps * abs(float(setup.op.y[self.output]))
        return max(of_output, setup.rounding_of_terms(self.row)) / self.unit / setup.tolerance

    def _when_moved(self) -> Iterator[tuple[float, float]]:
        """Yields the backward's value and the true one at each of the moved inputs that the op accepts."""
        op = self.setup.op
        for x, weight in () if self.setup.short_steps else self._moved_inputs():
            x = op.round(x)
            analytic = float(op.gradient_of(self.output, x)[self.coordinate])
            slope = self.slope_at(x, PRECISE_STEP * self.unit) if self.setup.wider else analytic
            if math.isfinite(analytic + slope):
                yield weight * analytic, weight * slope

    def _moved_inputs(self) -> Iterator[tuple[Tensor, float]]:
        """Yields inputs with this element moved, then its tensor, then all. Each has the entry's weight."""
        op = self.setup.op
        span = op.block_of(self.coordinate).span
        value, unit = float(op.x[self.coordinate]), float(op.unit[span].min())
        for moved in (*(value / divisor for divisor in _DIVISORS), value + math.copysign(unit, value)):
            x = op.x.clone()
            x[self.coordinate] = moved
            yield x, 1.0
        x = op.x.clone()
        x[span] /= _DIVISORS[0]
        yield x, 1 / _DIVISORS[0]
        yield from shrunk_inputs(op)
