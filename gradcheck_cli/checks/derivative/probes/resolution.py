"""Measures how small an error would have been found, by planting errors in the backward.

The invariant: a gradient is always put to the proof at its input's clearest entry. So an error that is proven
there when it is planted is also proven when it is real.
"""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy
from gradcheck_cli.checks.derivative.probes.entry import JacobianEntry
from gradcheck_cli.checks.derivative.probes.proof import EntryProof
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE

_GROWTH = 1.4  # of the planted error, from one try to the next


class _ScaledBackward(OpUnderTest):
    """An op whose gradients are all multiplied by a factor."""

    def __init__(self, op: OpUnderTest, factor: float) -> None:
        super().__init__(op.flat, op.pulse, op.first)
        self._factor = factor

    def backward(self, *args: Any, **options: Any) -> list[Tensor]:
        return [gradient * self._factor for gradient in super().backward(*args, **options)]


def _with_planted_error(setup: GradientSetup, factor: float) -> GradientSetup:
    """Returns a copy in which the backward is off by a factor. It keeps all that has been measured."""
    _ = setup.backward_format
    planted, op = copy.copy(setup), copy.copy(setup.op)
    op.op = _ScaledBackward(op.op, factor)
    planted.jacobians = Jacobians(op)
    return planted


def check_clearest_entry(
    entry: JacobianEntry, scale: float, unseen: float
) -> tuple[Discrepancy | None, float | None]:
    """Returns the error that is proven at this entry, or else the least relative error that would have been.

    `scale` is the input's largest entry. `unseen` is the relative error that could hide in this one's bar.
    """
    setup, value = entry.setup, abs(entry.analytic)
    size = entry.size_around(value, max(scale, value))
    slope = functools.cache(lambda: entry.slope(size))

    def proven_if_scaled_by(factor: float) -> Discrepancy | None:
        judged_against = size * max(1.0, factor)
        if not abs(factor * entry.analytic - slope().value) > setup.allowed(judged_against) > 0:
            return None
        suspect = entry if factor == 1 else replace(entry, setup=_with_planted_error(setup, factor))
        found = EntryProof(suspect, judged_against).prove(slope()).discrepancy
        return found if found.exceeds(setup.max_error) else None

    # Where every error bar is negligible, the search for suspects misses nothing, and no proof need be tried.
    is_plain = setup.arithmetic.how == "declared" and not setup.arithmetic.format.is_narrow
    is_sharp = is_plain and setup.oracle.format == FLOAT64 and unseen < NEGLIGIBLE * setup.tolerance
    if not is_sharp and (found := proven_if_scaled_by(1.0)):
        return found, None
    if not (value > 0 and setup.tolerance < 1):
        return None, None
    # A gradient that is too large also raises the size that it is judged against, and it is rounded.
    error = setup.allowed(size) / value / (1 - setup.tolerance) + unseen + setup.op.format.eps / 2
    while not is_sharp and error < 1:
        if proven_if_scaled_by(1 - error) and proven_if_scaled_by(1 + error):
            break
        error *= _GROWTH
    return None, (1 + NEGLIGIBLE) * error
