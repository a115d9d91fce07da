"""Takes the worst error of a failing trial apart.

numerical - analytic = (numerical - mean slope over the step) + (mean slope - analytic).
The first part is rounding or a jump in the forward. The second is curvature or a bend.
"""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.stock.data import Anatomy, DissectFailures, MeasureStepCurve
from gradcheck_cli.numerics.excerpt import Excerpt
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.numerics.line import SHARP, Line, Samples
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import largest, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import StepCurve
from gradcheck_cli.rounding.tolerances import FEW_ULPS, NEGLIGIBLE, distance_from_range, noise_bound

_NEIGHBOURS = 8
_BESIDE = 1e-9  # of the step: just off the point, where the backward takes a side


class _Errors:
    """The entries of one step's Jacobian whose error is above a floor, as stock measures it."""

    def __init__(self, vector_op: VectorOp, excerpt: Excerpt, floor: float) -> None:
        self.excerpt, numerical = excerpt, excerpt.numerical
        self._limit = (
            1 - FEW_ULPS * vector_op.format.eps
        )  # stock's own rounding can tip an entry at the limit
        difference = excerpt.analytic - numerical
        for block, tracked in zip(vector_op.outputs, vector_op.tracked, strict=True):
            if not tracked and any(vector_op.tracked):
                difference[:, block.span] = 0  # stock skips these
        rows, self._outputs = (~(difference.abs() <= floor)).nonzero(as_tuple=True)
        self._rows, coordinates = rows, excerpt.coordinates[rows]
        self._errors, self._sizes = (m[rows, self._outputs].abs().double() for m in (difference, numerical))
        for block in vector_op.inputs:
            if block.dtype.is_complex:
                # Stock judges a complex entry whole; the half with the larger error stands for it.
                mine = ((coordinates >= block.start) & (coordinates < block.stop)).nonzero()[:, 0]
                twin = rows[mine] + 1 - 2 * ((coordinates[mine] - block.start) % 2), self._outputs[mine]
                own, other = self._errors[mine], difference[twin].abs().double()
                self._errors[mine] = own.hypot(other) * ~(own < other)
                self._sizes[mine] = self._sizes[mine].hypot(numerical[twin].double())

    def worst(self, setting: Setting) -> tuple[int, int] | None:
        """Returns the row of the excerpt and the output."""
        if not len(self._errors):
            return None
        ratio = self._errors / (setting.atol + sys.float_info.min + setting.rtol * self._sizes)
        worst, index = ratio.nan_to_num_(torch.inf).max(0)
        return (int(self._rows[index]), int(self._outputs[index])) if worst > self._limit else None


def _is_stray(vector_op: VectorOp, coordinate: int, output: int, analytic: float, samples: Samples) -> bool:
    """Whether the backward gives none of what a tie allows: one side's slope, a mean of them, or zero."""
    beside = samples.a[samples.t != 0]
    low, high = min(0.0, beside.min()), max(0.0, beside.max())
    if not distance_from_range(analytic, low, high):
        return False
    # A peak narrower than the samples, or a tie among more than two, shows in the rows close by.
    for seed in range(_NEIGHBOURS):
        nearby = vector_op.round(
            vector_op.x
            + random_signed(vector_op.x, seed) * 2 * FEW_ULPS * vector_op.format.eps * vector_op.unit
        )
        row = vector_op.gradient_of(output, nearby).nan_to_num(0.0)
        low, high = min(low, float(row.min())), max(high, float(row.max()))
    return distance_from_range(analytic, low, high) > 0


def _dissect(
    vector_op: VectorOp, excerpt: Excerpt, sigmas: Tensor, setting: Setting, row: int, output: int
) -> Anatomy:
    """Samples one entry across the trial's step, and locates any bend or jump in it."""
    coordinate, eps = int(excerpt.coordinates[row]), setting.eps
    line = Line(vector_op, coordinate, output)
    analytic, numerical = float(excerpt.analytic[row, output]), float(excerpt.numerical[row, output])
    scale = largest(excerpt.of(vector_op.block_of(coordinate)).analytic)
    sigma = float(sigmas[output])
    ulp = vector_op.spacing_at(coordinate)
    noise = (noise_bound(sigma / math.sqrt(2)) + abs(analytic) * ulp) / eps
    samples = line.sample(eps)
    mean_slope, bend, jump, steep = analytic, None, None, False
    if len(samples.t) > 1:
        # On the very point of a bend the backward may take neither side, which splits the rise in two.
        beside = samples.where(samples.t != 0) if len(samples.t) > 2 else samples
        # A slope that hardly changes over the step has no bend that could account for the error.
        level = np.ptp(samples.a) < abs(numerical - analytic) * NEGLIGIBLE
        if not level and (
            found := line.find_break(beside.t, beside.a, lambda t: line.slope(t or eps * _BESIDE))
        ):
            bend = found.offset, found.before, found.after
        mean_slope = float(samples.areas.sum()) / float(samples.t[-1] - samples.t[0])
        if abs(numerical - mean_slope) > max(noise, abs(mean_slope - analytic)):
            excess = np.concatenate([[0.0], np.cumsum(np.diff(samples.f) - samples.areas)])
            steep = np.abs(np.diff(excess)).max() > SHARP * abs(excess[-1]) and len(samples.t) > 2 / SHARP
            if found := line.find_break(
                samples.t, samples.f - analytic * samples.t, lambda t: line.value(t) - analytic * t
            ):
                jump = found.offset, found.after - found.before
            bend = None
    return Anatomy(
        setting,
        vector_op.place(coordinate),
        coordinate,
        output,
        line.origin,
        analytic,
        numerical,
        mean_slope,
        scale,
        noise,
        sigma,
        vanished=eps <= ulp / 2,
        bend=bend,
        jump=jump,
        stray=bool(len(samples.t) > 2 and _is_stray(vector_op, coordinate, output, analytic, samples)),
        steep=bool(steep),
    )


def dissect_failures(worker: WorkerState, request: DissectFailures) -> tuple[Anatomy, ...]:
    failed, jacobians = request.failed, cached_jacobians(worker, request.point)
    if not (
        jacobians.vector_op.y.isfinite().all() and torch.stack(jacobians.analytic.aminmax()).isfinite().all()
    ):
        return ()
    sigmas = jacobians.noise(
        short_steps=request.point.execution.short_steps or request.arithmetic.quantises
    ).sigma
    known: dict[tuple[float, int, int], Anatomy] = {}
    anatomies = []
    floor = min((setting.atol for setting in failed), default=0.0) / 2

    @functools.lru_cache(1)
    def errors_at(eps: float, stepped: int) -> _Errors:
        rtols = [setting.rtol for setting in failed if setting.eps == eps]
        return _Errors(jacobians.vector_op, jacobians.excerpt(eps, rtols, stepped), floor)

    for setting in sorted(failed, key=lambda setting: setting.eps):
        errors = errors_at(setting.eps, jacobians.cost.stepped)
        if not errors.worst(setting):
            errors = errors_at(setting.eps, jacobians.cost.inputs)  # stock itself steps every input
        if entry := errors.worst(setting):
            key = setting.eps, int(errors.excerpt.coordinates[entry[0]]), entry[1]
            if key not in known:
                known[key] = _dissect(jacobians.vector_op, errors.excerpt, sigmas, setting, *entry)
            anatomies.append(replace(known[key], setting=setting))
    return tuple(anatomies)


def measure_step_curve(worker: WorkerState, request: MeasureStepCurve) -> StepCurve | None:
    entry = request.anatomy
    line = Line(VectorOp(worker.op_at(request.point)), entry.coordinate, entry.output)
    return line.step_curve(entry.scale, entry.setting.eps, short_steps=request.point.execution.short_steps)
