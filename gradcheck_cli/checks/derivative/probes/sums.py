"""Holds sums of entries to the forward, by shifting and scaling whole inputs.

Two faults show in no single entry. At a tie each element sits on a kink, but tied elements that move
together stay tied, so their shares must add up to the slope. And many entries may each be off by less than
their noise. Any way of breaking ties that autograd's own rules can give passes this.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Direction, Discrepancy, ErrorPattern, InputReading
from gradcheck_cli.checks.derivative.probes.changes import smoothest, steps_for, worst_output
from gradcheck_cli.checks.derivative.probes.proof import LEAST_REACH, SHORTER, noisy_drift, shared_drift
from gradcheck_cli.checks.derivative.probes.surroundings import size_of_sum, spilt_rounding
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.numerics.ladder import RUNG_RATIO
from gradcheck_cli.numerics.line import Drift, sample_along
from gradcheck_cli.numerics.vector_op import VectorOp, spacing
from gradcheck_cli.ops.tensors import OTHER_DRAW, largest, signed
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, FEW, noise_bound

_KINDS: tuple[Literal["shift", "scale"], ...] = ("shift", "scale")


def vector_of(own: VectorOp, direction: Direction) -> Tensor:
    """Returns the change of each coordinate for a unit of t."""
    vector = torch.zeros_like(own.x)
    for slot, block in zip(own.slots, own.inputs, strict=True):
        if slot.name in direction.inputs:
            vector[block.span] = own.x[block.span] if direction.kind == "scale" else 1.0
    return vector.where(own.x.isfinite(), 0.0)


def _is_no_jumps(
    pair: GradientAndTruth, vector: Tensor, output: int, reach: float, error: float
) -> bool | None:
    """Whether shorter lines bear the error out, or None if the dtype has none.

    Many small jumps look like a slope from afar.
    """
    own, truth = pair.own.vector_op, pair.truth.vector_op
    rounding, u = float(spacing(truth.y, truth.outputs)[output]), own.one_hot(output)
    reaches = [reach / times for times in SHORTER if reach / times >= LEAST_REACH * own.format.eps]
    drifts = [shared_drift(sample_along(own, truth, vector, u, each), rounding) for each in reaches]
    if any(abs(drift.value) + drift.bar < error / 2 for drift in drifts):
        return False
    if pair.witness is not None or any(drift.proven > error / 2 for drift in drifts):
        return True
    return False if drifts and not own.format.is_narrow else None


def _stays_level(analytic: float, drift: Drift) -> bool:
    """Whether the forward hardly changes where the backward says that it does. Jumps would be changes."""
    return abs(analytic + drift.value) < abs(analytic) / 2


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
    drift = noisy_drift(
        pair, sample_along(own, truth, vector, own.one_hot(output), reach), float(pair.sigma[output])
    )
    proven = min(drift.proven, seen / moved.step)
    analytic = float(row @ vector)
    if proven <= allowed or pair.is_residue(analytic, analytic + drift.value, drift.bar):
        return None

    # Off the ties, a backward that only shares them out wrongly is right.
    nudge = FEW * own.format.typical_loss * own.unit * signed(own.x, OTHER_DRAW)
    untied = own.gradient(own.round(own.x + nudge), own.one_hot(output))
    is_tie = abs(float((untied - row) @ vector) - drift.value) < abs(drift.value) / 2
    is_real = is_tie or _is_no_jumps(pair, vector, output, reach, proven)
    if is_real is False:
        return None
    is_real = is_real or _stays_level(analytic, drift)
    coordinate = int(((untied - row if is_tie else row) * vector).abs().nan_to_num(0.0).argmax())
    return Discrepancy(
        own.place(coordinate),
        float(own.x[coordinate]),
        coordinate,
        output,
        analytic / length,
        (analytic + drift.value) / length,
        drift.bar / length,
        size / length,
        proven / size if is_real else 0.0,
        pair.backward_format if proven < BEYOND_ROUNDING * size else pair.arithmetic.format,
        pair.witness,
        step=moved.step * length,
        may_be_jumps=not is_real,
        direction=direction,
        pattern=ErrorPattern("tie" if is_tie else "thin"),
    )


def _check_invariance(pair: GradientAndTruth, name: str) -> Discrepancy | None:
    """Holds the backward to zero along an input's scale, if the outputs ignore that as a norm's do.

    All outputs are summed by size. In 16 bits only that averages out enough rounding to show a wrong count.
    """
    own, truth = pair.own.vector_op, pair.truth.vector_op
    direction = Direction("scale", (name,), all_outputs=True)
    vector, u, reach = vector_of(own, direction), own.y.sign(), steps_for(pair)[-1]
    terms = own.gradient(own.x, u) * vector
    analytic, size = float(terms.sum()), max(float(terms.abs().sum()), float(own.y.abs().sum()))
    allowed = pair.tolerance * size + pair.underflow * float(vector.abs().sum())
    change = truth.values(truth.round(own.x + reach * vector)) - truth.y
    if not abs(analytic) > allowed or not abs(float(u @ change)) < reach * abs(analytic) / 2:
        return None
    drift = shared_drift(sample_along(own, truth, vector, u, reach), float((u * pair.sigma).norm()))
    if drift.proven <= allowed or not _stays_level(analytic, drift):
        return None
    coordinate = int(terms.abs().argmax())
    return Discrepancy(
        own.place(coordinate),
        float(own.x[coordinate]),
        coordinate,
        int(own.y.abs().argmax()),
        analytic,
        analytic + drift.value,
        drift.bar,
        size,
        drift.proven / size,
        pair.arithmetic.format,
        pair.witness,
        step=reach,
        direction=direction,
        pattern=ErrorPattern("thin"),
    )


def find_wrong_sum(pair: GradientAndTruth, readings: Sequence[InputReading], seed: int) -> Discrepancy | None:
    """Returns the first conviction, or else a disagreement that may be jumps.

    It tries each input alone, and then all together, since a tie may lie between two.
    """
    own = pair.own.vector_op
    scales = {reading.place.name: reading.scale for reading in readings}
    names = [slot.name for slot, block in zip(own.slots, own.inputs, strict=True) if block.size > 1]
    groups = [(name,) for name in names] + ([tuple(scales)] if len(scales) > 1 else [])
    u = signed(own.y, hash((seed, OTHER_DRAW)))
    gradient, doubt = own.gradient(own.x, u), None
    directions = [Direction(kind, group) for group in groups for kind in _KINDS]
    sums = (_check(pair, each, u, gradient, max(scales[name] for name in each.inputs)) for each in directions)
    invariances = (_check_invariance(pair, name) for name in names if pair.arithmetic.format.is_narrow)
    for found in filter(None, itertools.chain(sums, invariances)):
        if found.exceeds(pair.max_error):
            return found
        doubt = doubt or (found if found.may_be_jumps else None)
    return doubt
