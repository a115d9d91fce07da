"""The derivative probe at one point: picks the witness, reads each input, and moves off kinks."""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.evidence.derivative import Derivative, InputReading, MeasureDerivative
from gradcheck_cli.formats import FLOAT64
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.surface import Surface
from gradcheck_cli.ops.tensors import gap, largest, signed
from gradcheck_cli.probes.arithmetic import find_arithmetic
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.derivative.anatomy import dissect_failures
from gradcheck_cli.probes.derivative.curve import step_curve
from gradcheck_cli.probes.derivative.dense import Reading, read_inputs, summed_up
from gradcheck_cli.probes.derivative.non_finite import examine_non_finite
from gradcheck_cli.probes.derivative.projection import read_projections
from gradcheck_cli.probes.derivative.scene import Scene
from gradcheck_cli.probes.derivative.unrepeatable import find_unrepeatable
from gradcheck_cli.probes.measured import forget, jacobians_of, measured
from gradcheck_cli.probes.witness import matches, witness_surface

_BLURRED = 0.1


class _Probe:
    def __init__(self, bench: Bench, request: MeasureDerivative) -> None:
        self.bench, self.request = bench, request
        self.batched = request.batched and not request.projected

    def jacobians(self, surface: Surface, *, same_op: bool = True) -> Jacobians:
        point = replace(self.request.point, replayed=self.request.point.replayed and same_op)
        return jacobians_of(self.bench, point, surface, batched=self.batched)

    def scene(self, own: Jacobians) -> Scene:
        request = self.request
        scene = Scene(own, own, None, request.witnesses.arithmetic, request.max_error, request.gentle)
        if witness := request.witnesses.best:
            surface = witness_surface(self.bench, request.point, own.surface, witness)
            if surface is not None and matches(own.surface, surface, scene.own_noise):
                scene.truth, scene.witness = self.jacobians(surface, same_op=witness == "float64"), witness
        return scene

    def moved(self, scene: Scene) -> Scene | None:
        """The same op a little way off, where no input sits on a kink any more."""
        own = scene.own.surface
        noisiest = scene.arithmetic.format if scene.truth is scene.own else FLOAT64
        distance = max(3 * noisiest.eps**0.25, 16 * own.format.eps) * own.unit
        shift = signed(own.x, self.request.point.seed + 1) * distance.clamp(max=own.unit / 4)
        # If that leaves the domain, its edge is most likely at zero.
        outward = shift.abs() * torch.where(own.x < 0, -1, 1)
        for candidate in () if scene.gentle else (shift, outward):
            x = own.round(own.x + candidate)
            if all(bool(part.isfinite().all()) for part in own.values_and_gradient(x, signed(own.y, 0))):
                return self.scene(self.jacobians(own.moved_to(x)))
        return None

    def convicted(self, readings: list[InputReading]) -> bool:
        return any(reading.conviction(self.request.max_error) for reading in readings)

    def drawn(self, scene: Scene, reading: InputReading, **marks: bool) -> InputReading:
        found = reading.conviction(self.request.max_error)
        if found is None:
            return reading
        eps = next((setting.eps for setting in self.request.failed), None)
        surface = scene.own.surface
        curve = step_curve(surface, found.coordinate, found.output, found.scale, eps, gentle=scene.gentle)
        severed = surface.is_severed(found.output)
        return replace(reading, discrepancy=replace(found, curve=curve, severed=severed, **marks))  # type: ignore[arg-type]

    def read_dense(self, scene: Scene) -> list[InputReading]:
        first = read_inputs(scene)
        readings = [self.drawn(scene, summed_up(reading)) for reading in first]
        blurred = [self.blurred(reading, scene) for reading in first]
        # A gradient that vanishes here, such as one multiplied by an input that is zero, may not nearby.
        worth_moving = any(bool(mask.any()) for mask in blurred) or any(reading.zero for reading in readings)
        if self.convicted(readings) or not worth_moving or (moved := self.moved(scene)) is None:
            return readings
        merged = []
        for here, there, mask in zip(first, read_inputs(moved), blurred, strict=True):
            if here.summary.zero and not there.summary.zero:
                here = there
            elif here.summary.zero == there.summary.zero:
                here.uncertainty[mask] = torch.minimum(here.uncertainty, there.uncertainty)[mask]
            elsewhere = self.drawn(moved, there.summary, moved=True)
            merged.append(elsewhere if self.convicted([elsewhere]) else summed_up(here))
        return merged

    @staticmethod
    def blurred(reading: Reading, scene: Scene) -> torch.Tensor:
        best = float(reading.uncertainty.min()) if scene.truth.surface.format != FLOAT64 else 0.0
        return reading.uncertainty > min(_BLURRED, 100 * max(scene.tolerance, best))

    def read_projected(self, scene: Scene) -> list[InputReading]:
        readings = read_projections(scene, self.request.point.seed)
        blurred = any(reading.resolution > _BLURRED or reading.doubts for reading in readings)
        if not self.convicted(readings) and blurred and (moved := self.moved(scene)):
            return [
                self.drawn(moved, r, moved=True) for r in read_projections(moved, self.request.point.seed)
            ]
        return [self.drawn(scene, reading) for reading in readings]

    def read(self, scene: Scene) -> list[InputReading]:
        return self.read_projected(scene) if self.request.projected else self.read_dense(scene)

    def read_twin(self, scene: Scene) -> list[InputReading]:
        """An error that the float64 backward shares is not rounding, however narrow the op's own dtype."""
        own, twin = scene.own.surface, scene.truth.surface
        u = signed(own.y, 3)
        narrow, wide = own.gradient(own.x, u), twin.gradient(twin.x, u)
        spans = [block.span for block in own.inputs]
        if any(
            float(gap(narrow, wide)[s].max()) > 4 * scene.tolerance * largest(narrow[s])
            for s in spans
            if s.stop > s.start
        ):
            return []
        arithmetic, noise = find_arithmetic(twin, gentle=scene.gentle)
        wider = Scene(scene.truth, scene.truth, None, arithmetic, scene.max_error, scene.gentle)
        wider.own_noise = noise
        readings = (
            read_projections(wider, self.request.point.seed)
            if self.request.projected
            else [summed_up(r) for r in read_inputs(wider)]
        )
        return [self.drawn(wider, reading, in_float64=True) for reading in readings]


def measure_derivative(bench: Bench, request: MeasureDerivative) -> Derivative:
    probe = _Probe(bench, request)
    own = measured(bench, request.point, batched=probe.batched)
    forget(bench)
    surface = own.surface
    if not bool(surface.y.isfinite().all()):
        return Derivative(forward_finite=False)
    if not len(surface.x) or not len(surface.y):
        return Derivative()
    scene = probe.scene(own)
    gradient = surface.pull(surface.x, signed(surface.y, 0))[1]
    if bool(gradient.isfinite().all()) and not request.projected:
        gradient = own.analytic.double().sum(1)
    if not bool(gradient.isfinite().all()):
        return Derivative(non_finite=examine_non_finite(scene, gradient), witness=scene.witness)
    if not request.projected and (spread := find_unrepeatable(scene)):
        return Derivative(unrepeatable=spread)
    readings = probe.read(scene)
    coarse = scene.tolerance > 10 * request.max_error or any(
        r.resolution > 10 * scene.tolerance for r in readings
    )
    if scene.witness == "float64" and coarse and not probe.convicted(readings):
        in_float64 = probe.read_twin(scene)
        readings = in_float64 if probe.convicted(in_float64) else readings
    anatomies = () if probe.convicted(readings) else dissect_failures(scene, request.failed)
    return Derivative(True, tuple(readings), None, anatomies, scene.witness)
