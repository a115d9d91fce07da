"""Holds sums of entries to the forward, by shifting and scaling whole inputs.

Two faults show in no single entry. At a tie each element sits on a kink, but tied elements that move
together stay tied, so their shares must add up to the slope. And many entries may each be off by less than
their noise. Any way of breaking ties that autograd's own rules can give passes this.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Direction, Discrepancy, InputReading, Pattern
from gradcheck_cli.checks.derivative.probes.changes import smoothest, steps_for, worst_output
from gradcheck_cli.checks.derivative.probes.proof import LEAST_REACH, SHORTER, noisy_drift, shared_drift
from gradcheck_cli.checks.derivative.probes.surroundings import size_of_sum, spilt_rounding
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.ladder import RUNG_RATIO
from gradcheck_cli.numerics.line import sample_along
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.ops.tensors import OTHER_DRAW, largest, signed
from gradcheck_cli.tolerances import BEYOND_ROUNDING, FEW, noise_bound


def vector_of(own: VectorOp, direction: Direction) -> Tensor:
    """Returns the change of each coordinate for a unit of t."""
    vector = torch.zeros_like(own.x)
    for slot, block in zip(own.slots, own.inputs, strict=True):
        if slot.name in direction.inputs:
            vector[block.span] = own.x[block.span] if direction.kind == "scale" else 1.0
    return vector.where(own.x.isfinite(), 0.0)


def _may_be_jumps(pair: GradientAndTruth, vector: Tensor, output: int, reach: float, error: float) -> bool:
    """Whether shorter lines fail to bear the error out. Many small jumps look like a slope from afar."""
    own, truth = pair.own.vector_op, pair.truth.vector_op
    rounding = float(spacing(truth.y, truth.outputs)[output])
    reaches = [reach / times for times in SHORTER if reach / times >= LEAST_REACH * own.format.eps]
    drifts = [shared_drift(sample_along(own, truth, vector, output, each), rounding) for each in reaches]
    borne_out = pair.witness is not None or any(drift.proven > error / 2 for drift in drifts)
    return not borne_out or any(abs(drift.value) + drift.bar < error / 2 for drift in drifts)


def _check(
    pair: GradientAndTruth, direction: Direction, u: Tensor, gradient: Tensor, scale: float
) -> Discrepancy | None:
    """`gradient` is the backward's for the cotangent u, and `scale` the largest entry of the inputs."""
    own, truth = pair.own.vector_op, pair.truth.vector_op
    vector = vector_of(own, direction)
    length = 1.0 if direction.kind == "scale" else float(own.unit.where(vector != 0, torch.inf).min())
    if not vector.any():
        return None
    vector *= length
    everything = torch.ones_like(u, dtype=torch.bool)
    moved = smoothest(pair, vector, 0, steps_for(pair), everything, float((gradient * vector).norm()))
    change, u = moved.change, u * moved.weights
    terms = own.gradient(own.x, u) * moved.values
    floor = pair.tolerance * float(terms.norm())
    if not abs(float(u @ change.value - terms.sum())) > noise_bound(change.noise(u)) + floor:
        return None

    output = worst_output(own, change.value, u, lambda gradient: float(gradient @ moved.values))
    row = own.gradient(own.x, own.one_hot(output))
    seen = abs(float(change.value[output] - row @ moved.values)) - noise_bound(
        change.noise(own.one_hot(output))
    )
    size = size_of_sum(pair, vector, output) or scale * largest(vector)
    # A sum that cancels, as for a bias before a norm, keeps the rounding of the output's other terms.
    spill = spilt_rounding(pair, row)
    allowed = max(pair.tolerance * size, spill) + pair.underflow * float(vector.abs().sum())
    if not size or not seen / moved.step > allowed:
        return None
    reach = max(RUNG_RATIO * moved.step, LEAST_REACH * own.format.eps)
    drift = noisy_drift(pair, sample_along(own, truth, vector, output, reach), float(pair.sigma[output]))
    proven = min(drift.proven, seen / moved.step)
    if proven <= allowed:
        return None

    # Off the ties, a backward that only shares them out wrongly is right.
    nudge = FEW * own.format.typical_loss * own.unit * signed(own.x, OTHER_DRAW)
    untied = own.gradient(own.round(own.x + nudge), own.one_hot(output))
    is_tie = abs(float((untied - row) @ vector) - drift.value) < abs(drift.value) / 2
    if not is_tie and _may_be_jumps(pair, vector, output, reach, proven):
        return None
    coordinate = int(((untied - row if is_tie else row) * vector).abs().nan_to_num(0.0).argmax())
    analytic = float(row @ vector)
    return Discrepancy(
        own.place(coordinate),
        float(own.x[coordinate]),
        coordinate,
        output,
        analytic / length,
        (analytic + drift.value) / length,
        drift.bar / length,
        size / length,
        proven / size,
        pair.backward_format if proven < BEYOND_ROUNDING * size else pair.arithmetic.format,
        pair.witness,
        direction=direction,
        pattern=Pattern("tie" if is_tie else "thin"),
    )


def find_wrong_sum(pair: GradientAndTruth, readings: Sequence[InputReading], seed: int) -> Discrepancy | None:
    """Tries each input alone, and then all together, since a tie may lie between two."""
    own = pair.own.vector_op
    scales = {reading.place.name: reading.scale for reading in readings}
    groups = [(slot.name,) for slot, block in zip(own.slots, own.inputs, strict=True) if block.size > 1]
    u = signed(own.y, hash((seed, OTHER_DRAW)))
    gradient = own.gradient(own.x, u)
    for names in [*groups, *[tuple(scales)] * (len(scales) > 1)]:
        for direction in (Direction("shift", names), Direction("scale", names)):
            found = _check(pair, direction, u, gradient, max(scales[name] for name in names))
            if found and found.exceeds(pair.max_error):
                return found
    return None
