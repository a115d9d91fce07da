"""Takes the worst error of a failing trial apart.

numerical - analytic = (numerical - mean slope over the step) + (mean slope - analytic).
The first part is rounding or a jump in the forward. The second is curvature or a bend.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.stock.data import Anatomy, DissectFailures, MeasureStepCurve
from gradcheck_cli.checks.stock.probes.engine import DoubtfulEntries
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.excerpt import Excerpt
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.numerics.line import SHARP, Line, Samples
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import all_finite, largest, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import StepCurve
from gradcheck_cli.rounding.tolerances import FEW_ULPS, NEGLIGIBLE, distance_from_range, noise_bound

_NEIGHBOURS = 8
_BESIDE = 1e-9  # of the step: just off the point, where the backward takes a side


def _worst_entry(
    vector_op: VectorOp, doubtful: Sequence[DoubtfulEntries], setting: Setting
) -> tuple[Excerpt, int, int] | None:
    """Returns the rows of the input, the row and the output at which stock's limit is most exceeded."""
    is_checked = torch.ones_like(vector_op.y, dtype=torch.bool)
    for block, tracked in zip(vector_op.outputs, vector_op.tracked, strict=True):
        is_checked[block.span] = tracked or not any(vector_op.tracked)
    worst, found = 1 - FEW_ULPS * vector_op.format.eps, None  # stock's rounding can tip an entry at the limit
    for entries in (each for each in doubtful if len(each.rows)):
        errors, limits = entries.errors_and_limits(setting)
        ratios = (errors / (limits + sys.float_info.min)).nan_to_num_(torch.inf)
        ratio, at = ratios.where(is_checked[entries.columns], 0.0).max(0)
        if ratio > worst:
            row, error = int(entries.rows[at]), entries.analytic[at] - entries.numerical[at]
            if error.is_complex():  # stock judges it whole; the half with the larger error stands for it
                row = 2 * row + int(error.imag.abs() > error.real.abs())
            worst, found = float(ratio), (entries.excerpt, row, int(entries.columns[at]))
    return found


def _is_stray(vector_op: VectorOp, coordinate: int, output: int, analytic: float, samples: Samples) -> bool:
    """Whether the backward gives none of what a tie allows: one side's slope, a mean of them, or zero."""
    beside = samples.a[samples.t != 0]
    low, high = min(0.0, beside.min()), max(0.0, beside.max())
    if not distance_from_range(analytic, low, high):
        return False
    # A peak narrower than the samples, or a tie among more than two, shows in the rows close by.
    for seed in range(_NEIGHBOURS):
        shake = random_signed(vector_op.x, seed) * 2 * FEW_ULPS * vector_op.format.eps * vector_op.unit
        row = vector_op.gradient_of(output, vector_op.round(vector_op.x + shake)).nan_to_num(0.0)
        low, high = min(low, float(row.min())), max(high, float(row.max()))
    return distance_from_range(analytic, low, high) > 0


def _bend_in(line: Line, samples: Samples, eps: float) -> tuple[float, float, float] | None:
    """Returns where the backward's slope breaks within the step, and the slopes on either side."""
    # On the very point of a bend the backward may take neither side, which splits the rise in two.
    beside = samples.where(samples.t != 0) if len(samples.t) > 2 else samples
    found = line.find_break(beside.t, beside.a, lambda t: line.slope(t or eps * _BESIDE))
    return (found.offset, found.before, found.after) if found else None


def _jump_in(line: Line, samples: Samples, slope: float) -> tuple[float, float] | None:
    """Returns where the forward jumps within the step, and by how much."""
    found = line.find_break(samples.t, samples.f - slope * samples.t, lambda t: line.value(t) - slope * t)
    return (found.offset, found.after - found.before) if found else None


def _is_steep(samples: Samples) -> bool:
    """Whether most of the forward's change that the sampled slopes miss lies between two neighbours."""
    missed = np.diff(samples.f) - samples.areas
    return bool(np.abs(missed).max() > SHARP * abs(missed.sum()) and len(samples.t) > 2 / SHARP)


def _dissect(
    point: Point, vector_op: VectorOp, sigmas: Tensor, setting: Setting, rows: Excerpt, row: int, output: int
) -> Anatomy:
    """Samples one entry across the trial's step, and locates any bend or jump in it."""
    coordinate, eps, sigma = int(rows.coordinates[row]), setting.eps, float(sigmas[output])
    analytic, numerical = float(rows.analytic[row, output]), float(rows.numerical[row, output])
    line, ulp = Line(vector_op, coordinate, output), vector_op.spacing_at(coordinate)
    noise = (noise_bound(sigma / math.sqrt(2)) + abs(analytic) * ulp) / eps
    samples = line.sample(eps)
    mean_slope, bend, jump, steep = analytic, None, None, False
    if len(samples.t) > 1:
        mean_slope = float(samples.areas.sum()) / float(samples.t[-1] - samples.t[0])
        if abs(numerical - mean_slope) > max(noise, abs(mean_slope - analytic)):
            jump, steep = _jump_in(line, samples, analytic), _is_steep(samples)
        # A slope that hardly changes over the step has no bend that could account for the error.
        elif not np.ptp(samples.a) < abs(numerical - analytic) * NEGLIGIBLE:
            bend = _bend_in(line, samples, eps)
    return Anatomy(
        point,
        setting,
        vector_op.place(coordinate),
        coordinate,
        output,
        line.origin,
        analytic,
        numerical,
        mean_slope,
        largest(rows.analytic),
        noise,
        sigma,
        vanished=eps <= ulp / 2,
        bend=bend,
        jump=jump,
        stray=len(samples.t) > 2 and _is_stray(vector_op, coordinate, output, analytic, samples),
        steep=steep,
    )


def dissect_failures(worker: WorkerState, request: DissectFailures) -> tuple[Anatomy, ...]:
    point, failed, jacobians = request.point, request.failed, cached_jacobians(worker, request.point)
    vector_op = jacobians.vector_op
    if not (all_finite(vector_op.y) and all_finite(jacobians.analytic)):
        return ()
    sigmas = jacobians.noise(short_steps=point.execution.short_steps or request.quantises).sigma

    @functools.lru_cache(1)
    def doubtful(eps: float, stepped: int) -> list[DoubtfulEntries]:
        excerpt = jacobians.excerpt(eps, [setting.rtol for setting in failed if setting.eps == eps], stepped)
        floor = min(setting.atol for setting in failed) / 2
        return [DoubtfulEntries(excerpt, block, slice(None), floor) for block in vector_op.inputs]

    known: dict[tuple[float, int, int], Anatomy] = {}
    anatomies = []
    for setting in sorted(failed, key=lambda setting: setting.eps):
        entry = _worst_entry(vector_op, doubtful(setting.eps, jacobians.cost.stepped), setting)
        # Stock itself steps every input.
        if entry := entry or _worst_entry(vector_op, doubtful(setting.eps, jacobians.cost.inputs), setting):
            rows, row, output = entry
            if (key := (setting.eps, int(rows.coordinates[row]), output)) not in known:
                known[key] = _dissect(point, vector_op, sigmas, setting, *entry)
            anatomies.append(replace(known[key], setting=setting))
    return tuple(anatomies)


def measure_step_curve(worker: WorkerState, request: MeasureStepCurve) -> StepCurve | None:
    entry = request.anatomy
    line = Line(VectorOp(worker.op_at(request.point)), entry.coordinate, entry.output)
    return line.step_curve(entry.scale, entry.setting.eps, short_steps=request.point.execution.short_steps)
