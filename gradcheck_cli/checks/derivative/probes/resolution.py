"""Measures how small an error would have been found, by planting errors in the backward.

The invariant: a gradient is always held to its input's clearest entry, which the forward alone chooses. So an
error that this entry convicts when planted is convicted when it is real.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy
from gradcheck_cli.checks.derivative.probes.proof import CloseLook
from gradcheck_cli.checks.derivative.probes.surroundings import size_around
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE

_GROWTH = 1.4  # of the planted error, from one try to the next


class _Planted(OpUnderTest):
    """An op whose gradients are all multiplied by a factor."""

    def __init__(self, op: OpUnderTest, factor: float) -> None:
        super().__init__(op.flat, op.pulse, op.first)
        self._factor = factor

    def backward(self, *args: Any, **options: Any) -> list[Tensor]:
        return [gradient * self._factor for gradient in super().backward(*args, **options)]


class _ClearestEntry:
    def __init__(self, pair: GradientAndTruth, coordinate: int, output: int, most: float) -> None:
        """`most` is the input's largest entry."""
        self.pair, self.coordinate, self.output = pair, coordinate, output
        own = pair.own.vector_op
        self.analytic = float(own.gradient(own.x, own.one_hot(output))[coordinate])
        self.size = size_around(pair, coordinate, output, abs(self.analytic), max(most, abs(self.analytic)))

    @functools.cached_property
    def _slope(self) -> tuple[float, float, float]:
        """With its bar and step."""
        where = torch.tensor([self.coordinate], device=self.pair.own.vector_op.device)
        slopes = self.pair.climb(where, self.size, slice(self.output, self.output + 1))
        return float(slopes.value), float(slopes.bar), float(slopes.step)

    def conviction(self, factor: float = 1.0) -> Discrepancy | None:
        """Returns what this entry proves against the gradient, if that were multiplied by a factor."""
        pair, size = self.pair, self.size * max(1.0, factor)
        if not abs(factor * self.analytic - self._slope[0]) > pair.allowed(size) > 0:
            return None
        if factor != 1:
            planted = copy.copy(pair.own.vector_op)
            planted.op = _Planted(planted.op, factor)
            _ = pair.backward_format  # so that the copy need not measure it again
            pair = copy.copy(pair)
            pair.own = Jacobians(planted)
        found = CloseLook(pair, self.coordinate, self.output, size).examine(*self._slope)[0]
        return found if found.exceeds(pair.max_error) else None

    def resolution(self, unseen: float) -> float | None:
        """Returns the share by which the gradient must be off to be convicted.

        `unseen` is the share that the slope's error bar and the backward's own error take up.
        """
        pair, entry = self.pair, abs(self.analytic)
        if not (entry > 0 and pair.tolerance < 1):
            return None
        # A gradient that is too large also raises the size that it is judged against, and it is rounded.
        share = (
            pair.allowed(self.size) / entry / (1 - pair.tolerance)
            + unseen
            + pair.own.vector_op.format.eps / 2
        )
        while not self.is_sharp(unseen) and share < 1:
            if self.conviction(1 - share) and self.conviction(1 + share):
                break
            share *= _GROWTH
        return (1 + NEGLIGIBLE) * share

    def is_sharp(self, unseen: float) -> bool:
        """Whether every error bar is negligible here, so that the search for suspects misses nothing."""
        pair = self.pair
        precise = pair.truth.vector_op.format == FLOAT64 and pair.arithmetic.how == "declared"
        return precise and not pair.arithmetic.format.is_narrow and unseen < NEGLIGIBLE * pair.tolerance


def hold_to_clearest(
    pair: GradientAndTruth, coordinate: int, output: int, most: float, unseen: float
) -> tuple[Discrepancy | None, float | None]:
    """Returns the conviction at an input's clearest entry, or else the resolution there."""
    entry = _ClearestEntry(pair, coordinate, output, most)
    found = None if entry.is_sharp(unseen) else entry.conviction()
    return found, None if found else entry.resolution(unseen)
