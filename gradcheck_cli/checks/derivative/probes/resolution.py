"""Measures the resolution: how small an error would have been caught. It plants errors in the backward.

The real backward is always given the same proof at the same entry. So an error that is proven there when it
is planted is also proven when it is real.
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
    _ = setup.backward_format  # measured once, before the copies are made
    planted = copy.copy(setup)
    planted.op, planted.oracle = copy.copy(setup.op), copy.copy(setup.oracle)
    for each in (planted.op, planted.oracle):  # a wrong formula is wrong in float64 too
        each.op = _ScaledBackward(each.op, factor)
    return planted


def _is_nearly_exact(setup: GradientSetup, uncertainty: float) -> bool:
    """Whether the slopes are so precise that any error above the tolerance would have been proven already."""
    is_plain = setup.arithmetic.how == "declared" and not setup.arithmetic.format.is_narrow
    return is_plain and setup.oracle.format == FLOAT64 and uncertainty < NEGLIGIBLE * setup.tolerance


def check_clearest_entry(
    entry: JacobianEntry, largest_entry: float, uncertainty: float
) -> tuple[Discrepancy | None, float | None]:
    """Returns the error that is proven at this entry, or else the least relative error that would have been.

    `entry` is the one of its input at which an error shows best, and `uncertainty` the relative error that
    its error bar could hide. The planted error grows until it is proven both as too large and as too small.
    """
    setup, size = entry.setup, abs(entry.analytic)
    scale = entry.scale(size, max(largest_entry, size)) or largest_entry
    estimate = functools.cache(lambda: entry.estimate(scale))

    def proven_if_scaled_by(factor: float) -> Discrepancy | None:
        """Returns the error that is proven when the backward's results are multiplied by `factor`."""
        new_scale = scale * max(1.0, factor)
        if not abs(factor * entry.analytic - estimate().value) > setup.allowed(new_scale) > 0:
            return None
        suspect = entry if factor == 1 else replace(entry, setup=_with_planted_error(setup, factor))
        return EntryProof(suspect, new_scale, estimate()).run()

    needs_proofs = not _is_nearly_exact(setup, uncertainty)
    if needs_proofs and (found := proven_if_scaled_by(1.0)):
        return found, None
    if not (size > 0 and setup.tolerance < 1):
        return None, None
    # A gradient that is too large also raises the scale that it is judged at, and it is rounded.
    error = setup.allowed(scale) / size / (1 - setup.tolerance) + uncertainty + setup.op.format.eps / 2
    while needs_proofs and error < 1 and not all(map(proven_if_scaled_by, (1 - error, 1 + error))):
        error *= _GROWTH
    return None, (1 + NEGLIGIBLE) * error
