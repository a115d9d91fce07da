"""Takes the worst error of a failing trial apart.

numerical - analytic = (numerical - mean slope over the step) + (mean slope - analytic).
The first part is rounding or a jump in the forward. The second is curvature or a bend.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
import torch

from gradcheck_cli.evidence.derivative import Anatomy
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.line import Line, Samples
from gradcheck_cli.numerics.surface import spacing
from gradcheck_cli.ops.tensors import largest, signed
from gradcheck_cli.plan import Setting
from gradcheck_cli.probes.derivative.scene import Scene

_NEIGHBOURS = 8


class _Errors:
    """The entries of one step's Jacobian whose error is above a floor, as stock measures it."""

    def __init__(self, jacobians: Jacobians, eps: float, floor: float) -> None:
        surface, numerical = jacobians.surface, jacobians.central(eps)
        self._limit = 1 - 4 * surface.format.eps  # stock's own rounding can tip an entry at the limit
        difference = jacobians.analytic - numerical
        for block, tracked in zip(surface.outputs, surface.tracked, strict=True):
            if not tracked and any(surface.tracked):
                difference[:, block.span] = 0  # stock skips these
        rows, self._outputs = (~(difference.abs() <= floor)).nonzero(as_tuple=True)
        self._coordinates = rows
        self._errors, self._sizes = (m[rows, self._outputs].abs().double() for m in (difference, numerical))
        for block in surface.inputs:
            if block.dtype.is_complex:
                # Stock judges a complex entry whole; the half with the larger error stands for it.
                mine = ((rows >= block.start) & (rows < block.stop)).nonzero()[:, 0]
                twin = block.start + ((rows[mine] - block.start) ^ 1), self._outputs[mine]
                own, other = self._errors[mine], difference[twin].abs().double()
                self._errors[mine] = own.hypot(other) * ~(own < other)
                self._sizes[mine] = self._sizes[mine].hypot(numerical[twin].double())

    def worst(self, setting: Setting) -> tuple[int, int] | None:
        if not len(self._errors):
            return None
        ratio = self._errors / (setting.atol + 1e-300 + setting.rtol * self._sizes)
        worst, index = ratio.nan_to_num_(torch.inf).max(0)
        return (int(self._coordinates[index]), int(self._outputs[index])) if worst > self._limit else None


def _is_stray(scene: Scene, coordinate: int, output: int, analytic: float, samples: Samples) -> bool:
    """At a tie the backward may give any one side's slope, a mean of them, or zero. It may give no other."""
    surface, beside = scene.own.surface, samples.a[samples.t != 0]
    low, high = min(0.0, beside.min()), max(0.0, beside.max())
    slack = 0.25 * (high - low)
    if low - slack <= analytic <= high + slack:
        return False
    # A peak narrower than the samples, or a tie among more than two, shows in the rows close by.
    for seed in range(_NEIGHBOURS):
        nearby = surface.round(surface.x + signed(surface.x, seed) * 8 * surface.format.eps * surface.unit)
        row = surface.gradient(nearby, surface.one_hot(output)).nan_to_num(0.0)
        low, high = min(low, float(row.min())), max(high, float(row.max()))
    return not low - 0.25 * (high - low) <= analytic <= high + 0.25 * (high - low)


def _dissect(scene: Scene, setting: Setting, coordinate: int, output: int) -> Anatomy:
    surface, eps = scene.own.surface, setting.eps
    line = Line(surface, surface, coordinate, output)
    analytic = float(scene.own.analytic[coordinate, output])
    numerical = float(scene.own.central(eps)[coordinate, output])
    scale = largest(scene.own.analytic[surface.inputs[surface.input_of(coordinate)].span])
    sigma = float(scene.own_noise.sigma[output])
    ulp = float(spacing(surface.x, surface.inputs)[coordinate])
    noise = (4 * sigma + abs(analytic) * ulp) / eps
    samples = line.sample(eps)
    mean_slope, bend, jump, steep = analytic, None, None, False
    if len(samples.t) > 1:
        # On the very point of a bend the backward may take neither side, which splits the rise in two.
        beside = samples.where(samples.t != 0) if len(samples.t) > 2 else samples
        area = float(samples.areas.sum())
        # A slope that hardly changes over the step has no bend that could account for the error.
        level = np.ptp(samples.a) < abs(numerical - analytic) / 16
        if not level and (
            found := line.find_break(beside.t, beside.a, lambda t: line.value_and_slope(t or eps * 1e-9)[1])
        ):
            bend = found.offset, found.before, found.after
            # A trapezoid takes the bend to lie midway between its samples.
            after = int(np.searchsorted(beside.t, found.offset))
            midway = float(beside.t[after - 1] + beside.t[after]) / 2
            area = float(beside.areas.sum()) + (found.after - found.before) * (midway - found.offset)
        mean_slope = area / float(samples.t[-1] - samples.t[0])
        if abs(numerical - mean_slope) > max(noise, abs(mean_slope - analytic)):
            excess = np.concatenate([[0.0], np.cumsum(np.diff(samples.f) - samples.areas)])
            steep = np.abs(np.diff(excess)).max() > 0.3 * abs(excess[-1]) and len(samples.t) > 8
            if found := line.find_break(
                samples.t, samples.f - analytic * samples.t, lambda t: line.value(t) - analytic * t
            ):
                jump = found.offset, found.after - found.before
            bend = None
    return Anatomy(
        setting,
        surface.place(coordinate),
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
        stray=bool(len(samples.t) > 2 and _is_stray(scene, coordinate, output, analytic, samples)),
        steep=bool(steep),
    )


def dissect_failures(scene: Scene, failed: tuple[Setting, ...]) -> tuple[Anatomy, ...]:
    known: dict[tuple[float, int, int], Anatomy] = {}
    anatomies = []
    floor = min((setting.atol for setting in failed), default=0.0) / 2
    errors_at = functools.lru_cache(1)(lambda eps: _Errors(scene.own, eps, floor))
    for setting in sorted(failed, key=lambda setting: setting.eps):
        if entry := errors_at(setting.eps).worst(setting):
            key = setting.eps, *entry
            if key not in known:
                known[key] = _dissect(scene, setting, *entry)
            anatomies.append(replace(known[key], setting=setting))
    return tuple(anatomies)
