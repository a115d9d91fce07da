"""Checks sums of entries, by shifting and scaling whole inputs.

Two faults show in no single entry. At a tie each element sits on a kink, but tied elements that move
together stay tied, so their shares must add up to the slope. And many entries may each be off by less than
their noise. Any way of breaking ties that autograd's own rules can give passes this.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Direction, Discrepancy, ErrorPattern, InputReading
from gradcheck_cli.checks.derivative.probes.directions import best_displacement, steps_to_try, worst_output
from gradcheck_cli.checks.derivative.probes.entry import shrunk_inputs
from gradcheck_cli.checks.derivative.probes.proof import LEAST_REACH, SHORTER
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.line import SlopeGap, sample_along
from gradcheck_cli.numerics.slopes import STEP_RATIO
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import OTHER_DRAW, largest, random_signed
from gradcheck_cli.rounding.tolerances import FEW_ULPS, noise_bound


def find_wrong_sum(setup: GradientSetup, readings: Sequence[InputReading], seed: int) -> Discrepancy | None:
    """Returns the first sum that is proven wrong, or else a disagreement that may be jumps in the forward.

    It moves each input alone, and then all together, since a tie may lie between two.
    """
    op, doubt = setup.op, None
    scales = {reading.place.name: reading.scale for reading in readings}
    names = [slot.name for slot, block in zip(op.slots, op.inputs, strict=True) if block.size > 1]
    groups = [(name,) for name in names] + ([tuple(scales)] if len(scales) > 1 else [])
    u = random_signed(op.y, hash((seed, OTHER_DRAW)))
    gradient = op.gradient(u)
    sums = (
        _check_sum(setup, direction, u, gradient, max(scales[name] for name in group))
        for group in groups
        for direction in (Direction("shift", group), Direction("scale", group))
    )
    invariances = (
        _check_scale_invariance(setup, name) for name in names if setup.arithmetic.format.is_narrow
    )
    for found in filter(None, itertools.chain(sums, invariances)):
        if found.exceeds(setup.max_error):
            return found
        doubt = doubt or (found if found.may_be_jumps else None)
    return doubt


def vector_of(op: VectorOp, direction: Direction) -> Tensor:
    """Returns dx/dt, where t is the shift or the relative scaling of the direction's inputs."""
    vector = torch.zeros_like(op.x)
    for slot, block in zip(op.slots, op.inputs, strict=True):
        if slot.name in direction.inputs:
            x = op.x[block.span]
            vector[block.span] = x if direction.kind == "scale" else x * 0 + 1
    return vector.nan_to_num_(0.0, 0.0, 0.0)  # an infinite input stays


def _check_sum(
    setup: GradientSetup, direction: Direction, u: Tensor, gradient: Tensor, scale: float
) -> Discrepancy | None:
    """Compares the backward with the forward along a direction: for all outputs, and then for the worst.

    `gradient` is the backward's for the cotangent u, and `scale` the largest entry of the inputs that move.
    """
    op = setup.op
    vector = vector_of(op, direction)
    if not vector.any():
        return None
    length = 1.0 if direction.kind == "scale" else float(op.unit.where(vector != 0, torch.inf).min())
    vector *= length
    moved = best_displacement(setup, vector, 0, steps_to_try(setup), slope=float((gradient * vector).norm()))
    change, u = moved.change, u * moved.weights
    terms = (gradient if moved.weights.min() == 1 else op.gradient(u)) * moved.values
    bar = noise_bound(change.sigma(u)) + setup.tolerance * float(terms.norm())
    if not abs(float(u @ change.value - terms.sum())) > bar:
        return None

    output = worst_output(op, change.value, u, lambda gradient: gradient @ moved.values)
    row, alone = op.gradient_of(output), op.one_hot(output)
    seen = (
        abs(float(change.value[output] - row @ moved.values)) - noise_bound(change.sigma(alone))
    ) / moved.step
    size = _size_of_terms(setup, vector, output) or scale * largest(vector)
    # A sum that cancels, as for a bias before a norm, keeps the rounding of the output's other terms.
    allowed = max(setup.tolerance * size, setup.rounding_of_terms(row)) + setup.underflow * float(
        vector.norm(1)
    )
    if not size or not seen > allowed:
        return None
    reach = max(STEP_RATIO * moved.step, LEAST_REACH * op.format.eps)
    gap = setup.gap_along(sample_along(op, setup.oracle, vector, alone, reach), setup.sigma_at(output))
    proven, analytic = min(gap.least, seen), float(row @ vector)
    if proven <= allowed or setup.is_residue(analytic, analytic + gap.value, gap.bar):
        return None

    # Off the ties, a backward that only shares them out wrongly is right.
    nudge = FEW_ULPS * op.format.typical_loss * op.unit * random_signed(op.x, OTHER_DRAW)
    by_untying = op.gradient_of(output, op.round(op.x + nudge)) - row
    is_tie = abs(float(by_untying @ vector) - gap.value) < abs(gap.value) / 2
    is_real = is_tie or _holds_on_shorter_lines(setup, vector, output, reach, proven)
    if is_real is False:
        return None
    is_real = is_real or _forward_stays_level(analytic, gap)
    terms = (by_untying if is_tie else row) * vector
    return replace(
        _discrepancy(setup, direction, terms, output, analytic, gap, size, length),
        proven=proven / size if is_real else 0.0,
        format=setup.format_behind(proven, size),
        step=moved.step * length,
        may_be_jumps=not is_real,
        pattern=ErrorPattern("tie" if is_tie else "thin"),
    )


def _check_scale_invariance(setup: GradientSetup, name: str) -> Discrepancy | None:
    """Checks that the backward gives zero along an input's scale, if the outputs ignore that as a norm's do.

    It sums the sizes of all outputs. In 16 bits only that averages out enough rounding to show a wrong count.
    """
    op, oracle = setup.op, setup.oracle
    direction = Direction("scale", (name,), all_outputs=True)
    vector, u, reach = vector_of(op, direction), op.y.sign(), steps_to_try(setup)[-1]
    terms = op.gradient(u) * vector
    analytic, size = float(terms.sum()), max(float(terms.norm(1)), float(op.y.norm(1)))
    allowed = setup.tolerance * size + setup.underflow * float(vector.norm(1))
    change = oracle.values(oracle.round(op.x + reach * vector)) - oracle.y
    if not abs(analytic) > allowed or not abs(float(u @ change)) < reach * abs(analytic) / 2:
        return None
    gap = sample_along(op, oracle, vector, u, reach).gap_on_both_sides(float((u * setup.sigma).norm()))
    if gap.least <= allowed or not _forward_stays_level(analytic, gap):
        return None
    found = _discrepancy(setup, direction, terms, int(op.y.abs().argmax()), analytic, gap, size)
    return replace(found, step=reach, pattern=ErrorPattern("thin"))


def _discrepancy(
    setup: GradientSetup,
    direction: Direction,
    terms: Tensor,
    output: int,
    analytic: float,
    gap: SlopeGap,
    size: float,
    length: float = 1.0,
) -> Discrepancy:
    """Returns a sum's disagreement, placed at its largest term. A unit of its line is `length` in t."""
    op, coordinate = setup.op, int(terms.abs().nan_to_num(0.0).argmax())
    where = op.place(coordinate), float(op.x[coordinate]), coordinate, output
    figures = analytic / length, (analytic + gap.value) / length, gap.bar / length, size / length
    return Discrepancy(
        *where, *figures, gap.least / size, setup.arithmetic.format, setup.wider, direction=direction
    )


def _size_of_terms(setup: GradientSetup, vector: Tensor, output: int) -> float:
    """Returns the summed size of the terms in an output's slope along a vector, here or at scaled inputs."""
    op = setup.op
    points = [(op.x, 1.0), *(() if setup.short_steps else (*shrunk_inputs(op), (2 * op.x, 1.0)))]
    return max(
        weight * float((op.gradient_of(output, op.round(x)) * vector).abs().nansum().nan_to_num(posinf=0.0))
        for x, weight in points
    )


def _holds_on_shorter_lines(
    setup: GradientSetup, vector: Tensor, output: int, reach: float, error: float
) -> bool | None:
    """Whether shorter lines show the error too, or None if the dtype has none that could tell.

    Many small jumps in the forward look like a slope from afar, and vanish up close.
    """
    op, rounding = setup.op, float(setup.oracle.y_spacing[output])
    gaps = [
        sample_along(op, setup.oracle, vector, op.one_hot(output), reach / times).gap_on_both_sides(rounding)
        for times in SHORTER
        if reach / times >= LEAST_REACH * op.format.eps
    ]
    if any(gap.most < error / 2 for gap in gaps):
        return False
    if setup.wider or any(gap.least > error / 2 for gap in gaps):
        return True
    return False if gaps and not op.format.is_narrow else None


def _forward_stays_level(analytic: float, gap: SlopeGap) -> bool:
    """Whether the forward hardly changes where the backward says that it does. Jumps would be changes."""
    return abs(analytic + gap.value) < abs(analytic) / 2
