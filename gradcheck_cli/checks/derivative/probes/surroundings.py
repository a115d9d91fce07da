"""The size of the entries around one, against which its error is judged.

A large entry elsewhere, as a padded row has, excuses nothing. But a small entry is often what is left of larger
terms, as in a saturated tanh, and carries their rounding. Those terms show when the inputs are moved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.line import PRECISE_STEP, central_slope
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest, largest_ordinary, signed

_DIVISORS = (4, -2, 2)  # of an input: out of saturation, across zero, and off a root of the derivative


def spilt_rounding(pair: GradientAndTruth, row: Tensor) -> float:
    """Returns what the rounding of an output's largest term, among all inputs, can add to each other term.

    `row` is the output's gradient, and a term is an entry of it times its input's size.
    """
    return pair.arithmetic.format.typical_loss * largest(row * pair.own.vector_op.unit)


def _moves(pair: GradientAndTruth, coordinate: int) -> Iterator[tuple[Tensor, float]]:
    """Yields points at which an entry may show its terms, each with the weight of the entry there."""
    own = pair.own.vector_op
    span = own.inputs[own.input_of(coordinate)].span
    x, unit = float(own.x[coordinate]), float(own.unit[span].min())
    for value in (*(x / divisor for divisor in _DIVISORS), x + math.copysign(unit, x)):
        point = own.x.clone()
        point[coordinate] = value
        yield point, 1.0
    alone = own.x.clone()
    alone[span] /= _DIVISORS[0]
    yield alone, 1 / _DIVISORS[0]
    yield from _shrunk(own)


def _shrunk(own: VectorOp) -> Iterator[tuple[Tensor, float]]:
    """Yields all inputs shrunk. The weights undo the growth of a normalisation's slopes."""
    return ((own.x / divisor, 1 / divisor) for divisor in _DIVISORS if divisor > 0)


def size_around(
    pair: GradientAndTruth,
    coordinate: int,
    output: int,
    crossing: float,
    most: float,
    enough: float = math.inf,
) -> float:
    """Returns a size from `crossing`, which its row and its column both reach, to the input's `most`.

    It stops looking once it has found `enough`.
    """
    own, truth = pair.own.vector_op, pair.truth.vector_op
    size, seen = crossing, False
    if pair.witness and size < most:  # without one, the forward's own noise covers this
        spilt = spilt_rounding(pair, own.gradient(own.x, own.one_hot(output))) / float(own.unit[coordinate])
        size = max(size, spilt / pair.tolerance)
    for point, weight in () if pair.short_steps else _moves(pair, coordinate):
        if size >= min(most, enough):
            return min(size, most)
        point = own.round(point)
        slopes = [float(own.gradient(point, own.one_hot(output))[coordinate])]
        if pair.witness:  # a narrow backward may give zero there too
            slopes.append(
                central_slope(truth, point, coordinate, output, PRECISE_STEP * float(own.unit[coordinate]))
            )
        if math.isfinite(sum(slopes)):
            size, seen = max(size, weight * max(map(abs, slopes))), True
    # An op that cannot be moved gets the benefit of the doubt, short of a padded row's shelter.
    return min(size if seen else max(size, _ordinary_slope(own, coordinate)), most)


def _ordinary_slope(own: VectorOp, coordinate: int) -> float:
    span = own.inputs[own.input_of(coordinate)].span
    return largest_ordinary(own.gradient(own.x, signed(own.y, 0))[span])


def size_of_sum(pair: GradientAndTruth, direction: Tensor, output: int) -> float:
    """Returns the size of the terms in an output's slope along a direction, or 0 if the backward has none."""
    own = pair.own.vector_op
    points = [(own.x, 1.0), *(() if pair.short_steps else (*_shrunk(own), (2 * own.x, 1.0)))]
    sums = ((own.gradient(own.round(x), own.one_hot(output)) * direction).abs().nansum() for x, _ in points)
    return max(
        weight * float(total.nan_to_num(posinf=0.0)) for total, (_, weight) in zip(sums, points, strict=True)
    )
