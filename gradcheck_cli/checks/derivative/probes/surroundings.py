"""The size of the entries around one, against which its error is judged.

A large entry elsewhere, as a padded row has, excuses nothing. But a small entry is often what is left of
larger terms, as in a saturated tanh, and carries their rounding. Those terms show when the inputs are moved.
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
_SHRINKINGS = (4, 2, 16)  # of all inputs
_SATURATED = 2 * _DIVISORS[0]  # an entry that grows more than this in a move outgrows a logarithm's slope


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
    return ((own.x / divisor, 1 / divisor) for divisor in _SHRINKINGS)


def size_around(
    pair: GradientAndTruth,
    coordinate: int,
    output: int,
    crossing: float,
    most: float,
    enough: float = math.inf,
) -> float:
    """Returns a size between `crossing`, which its row and its column both reach, and `most`.

    `most` is the input's largest entry. The search stops once it has found `enough`.
    """
    size, tried = max(crossing, min(_spilt_size(pair, coordinate, output), most)), False
    for given, true in _entry_when_moved(pair, coordinate, output) if size < min(most, enough) else ():
        size, tried = max(size, abs(given), abs(true)), True
        if size >= min(most, enough):
            break
    if not tried and size < min(most, enough):
        # An op that cannot be moved gets the benefit of the doubt, short of a padded row's shelter.
        size = max(size, _ordinary_slope(pair.own.vector_op, coordinate))
    return min(size, most)


def is_saturation(pair: GradientAndTruth, coordinate: int, output: int, slope: float, error: float) -> bool:
    """Whether an error is within the rounding of the output's terms, and gone where the entry is far larger.

    In a narrow dtype a whole input can be saturated, so that even its largest entry is mostly rounding.
    """
    if error > pair.tolerance * _spilt_size(pair, coordinate, output):
        return False
    return any(
        abs(true) > _SATURATED * abs(slope) and abs(given - true) <= pair.tolerance * abs(true)
        for given, true in _entry_when_moved(pair, coordinate, output)
    )


def _spilt_size(pair: GradientAndTruth, coordinate: int, output: int) -> float:
    """Returns the size of an entry whose allowed error is the rounding of this output and of its terms."""
    own = pair.own.vector_op
    if pair.witness is None:
        return 0.0  # the forward's own noise then covers that
    of_output = 2 * pair.arithmetic.format.eps * abs(float(own.y[output]))
    of_terms = spilt_rounding(pair, own.gradient(own.x, own.one_hot(output)))
    return max(of_output, of_terms) / float(own.unit[coordinate]) / pair.tolerance


def _entry_when_moved(pair: GradientAndTruth, coordinate: int, output: int) -> Iterator[tuple[float, float]]:
    """Yields the backward's entry and a witness's, at each moved point that the op takes."""
    own, step = pair.own.vector_op, PRECISE_STEP * float(pair.own.vector_op.unit[coordinate])
    for point, weight in () if pair.short_steps else _moves(pair, coordinate):
        point = own.round(point)
        given = true = float(own.gradient(point, own.one_hot(output))[coordinate])
        if pair.witness:
            true = central_slope(pair.truth.vector_op, point, coordinate, output, step)
        if math.isfinite(given + true):
            yield weight * given, weight * true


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
