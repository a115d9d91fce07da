"""The derivative probe at one point: picks the witness, reads each input, and moves off kinks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from gradcheck_cli.checks.derivative.data import Derivative, InputReading, MeasureDerivative
from gradcheck_cli.checks.derivative.probes.dense import JacobianReading, read_inputs, summed_up
from gradcheck_cli.checks.derivative.probes.narrowest import find_arithmetic
from gradcheck_cli.checks.derivative.probes.nodes import if_found, node_with_error
from gradcheck_cli.checks.derivative.probes.non_finite import examine_non_finite
from gradcheck_cli.checks.derivative.probes.projection import read_projections
from gradcheck_cli.checks.derivative.probes.sums import find_wrong_sum, vector_of
from gradcheck_cli.checks.derivative.probes.surrogates import is_flat_or_identity
from gradcheck_cli.checks.derivative.probes.truth import GradientAndTruth
from gradcheck_cli.checks.derivative.probes.unrepeatable import find_unrepeatable
from gradcheck_cli.checks.derivative.probes.witness import matches, witness_op
from gradcheck_cli.numerics.curve import step_curve
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import forget, jacobians_of, measured
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, largest, signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, FEW, GROSS_ERROR, MANY, NEGLIGIBLE

_BLURRED = GROSS_ERROR / 2  # an uncertainty that is worth moving off a kink for
_FARTHEST_MOVE = 0.25  # of an input's size


def _backward_draws(own: VectorOp) -> bool:
    tensors = own.tensors_at(own.x)
    outputs, before = own.call(tensors), generator_states(own.device)
    own.op.backward(outputs, [tensors[index] for index in own.op.checked], own.cotangents(signed(own.y, 0)))
    return generator_states(own.device) != before


class _Probe:
    def __init__(self, worker: WorkerState, request: MeasureDerivative) -> None:
        self.worker, self.request = worker, request
        self.point = request.point.unbatched() if request.projected else request.point

    def jacobians(self, vector_op: VectorOp, *, same_op: bool = True) -> Jacobians:
        point = self.point if same_op else self.point.without_graph()
        return jacobians_of(self.worker, point, vector_op)

    def pair(self, own: Jacobians) -> GradientAndTruth:
        request = self.request
        pair = GradientAndTruth(
            own,
            own,
            None,
            request.wider_forward.arithmetic,
            request.max_error,
            request.point.execution.short_steps,
            with_resolution=request.with_resolution,
        )
        if witness := request.wider_forward.best:
            vector_op = witness_op(self.worker, request.point, own.vector_op, witness)
            if vector_op is not None and matches(own.vector_op, vector_op, pair.own_noise):
                pair.truth, pair.witness = self.jacobians(vector_op, same_op=witness == "float64"), witness
        return pair

    def moved(self, pair: GradientAndTruth) -> GradientAndTruth | None:
        """Returns the same op a little way off, where no input sits on a kink any more."""
        own = pair.own.vector_op
        noisiest = pair.arithmetic.format if pair.truth is pair.own else FLOAT64
        distance = min(max(FEW * noisiest.clear_shift, FEW**2 * own.format.eps), _FARTHEST_MOVE)
        shift = signed(own.x, self.request.point.seed + 1) * distance * own.unit
        # If that leaves the domain, its edge is most likely at zero.
        outward = shift.abs() * torch.where(own.x < 0, -1, 1)
        for candidate in () if pair.short_steps else (shift, outward):
            x = own.round(own.x + candidate)
            if all(bool(part.isfinite().all()) for part in own.values_and_gradient(x, signed(own.y, 0))):
                return replace(self.pair(self.jacobians(own.moved_to(x))), moved=distance)
        return None

    def convicted(self, readings: list[InputReading]) -> bool:
        return any(reading.conviction(self.request.max_error) for reading in readings)

    def detailed(self, pair: GradientAndTruth, reading: InputReading) -> InputReading:
        """Adds to a conviction what helps in mending it."""
        found = reading.conviction(self.request.max_error)
        if found is None:
            return reading
        own, curve = pair.own.vector_op, None
        if found.direction:
            vector = vector_of(own, found.direction)
        else:
            vector = torch.zeros_like(own.x)
            vector[found.coordinate] = 1.0
            entry = found.coordinate, found.output
            curve = step_curve(own, *entry, found.scale, self.request.test_step, short_steps=pair.short_steps)
        # The float64 run shows each node's part more clearly, if it has the error too.
        runs = [pair.truth.vector_op] * (pair.witness == "float64") + [own]
        search = partial(
            node_with_error, vector=vector, output=found.output, error=found.analytic - found.slope
        )
        found = replace(
            found,
            curve=curve,
            severed=own.is_severed(found.output),
            moved=pair.moved,
            in_float64=pair.in_float64,
            node=next(filter(None, (if_found(run, partial(search, run)) for run in runs)), None),
            surrogate=is_flat_or_identity(own, found),
            backward_draws=self.point.wrappers.pinned and _backward_draws(own),
        )
        return replace(reading, discrepancy=found)

    def read_dense(self, pair: GradientAndTruth) -> list[InputReading]:
        first = read_inputs(pair)
        readings = [self.detailed(pair, summed_up(reading)) for reading in first]
        blurred = [self.blurred(reading, pair) for reading in first]
        # A gradient that vanishes here, such as one multiplied by an input that is zero, may not nearby.
        worth_moving = any(bool(mask.any()) for mask in blurred) or any(reading.zero for reading in readings)
        if self.convicted(readings) or not worth_moving or (moved := self.moved(pair)) is None:
            return readings
        merged = []
        for here, there, mask in zip(first, read_inputs(moved), blurred, strict=True):
            if here.summary.zero and not there.summary.zero:
                here = there
            elif here.summary.zero == there.summary.zero:
                here.uncertainty[mask] = torch.minimum(here.uncertainty, there.uncertainty)[mask]
                known = filter(
                    None, (here.summary.resolution, there.summary.resolution if mask.any() else None)
                )
                here.summary = replace(here.summary, resolution=min(known, default=None))
            elsewhere = self.detailed(moved, there.summary)
            merged.append(elsewhere if self.convicted([elsewhere]) else summed_up(here))
        return merged

    @staticmethod
    def blurred(reading: JacobianReading, pair: GradientAndTruth) -> torch.Tensor:
        best = float(reading.uncertainty.min()) if pair.truth.vector_op.format != FLOAT64 else 0.0
        return reading.uncertainty > min(_BLURRED, MANY * max(pair.tolerance, best))

    def read_projected(self, pair: GradientAndTruth) -> list[InputReading]:
        readings = read_projections(pair, self.request.point.seed, self.request.suspects)
        blurred = any(reading.uncertainty > _BLURRED or reading.doubts for reading in readings)
        if not self.convicted(readings) and blurred and (moved := self.moved(pair)):
            return [self.detailed(moved, r) for r in read_projections(moved, self.request.point.seed)]
        return [self.detailed(pair, reading) for reading in readings]

    def read(self, pair: GradientAndTruth) -> list[InputReading]:
        readings = self.read_projected(pair) if self.request.projected else self.read_dense(pair)
        if self.convicted(readings) or not (found := find_wrong_sum(pair, readings, self.point.seed)):
            return readings
        if found.may_be_jumps:
            return [replace(r, doubts=1) if r.place.name == found.place.name else r for r in readings]
        blamed = next(reading for reading in readings if reading.place.name == found.place.name)
        return [self.detailed(pair, replace(blamed, discrepancy=found))]

    def read_twin(self, pair: GradientAndTruth) -> list[InputReading]:
        """Reads the op's float64 run if its gradient is the same. An error that both share is no rounding."""
        own, twin = pair.own.vector_op, pair.truth.vector_op
        u = signed(own.y, OTHER_DRAW)
        narrow, wide = own.gradient(own.x, u), twin.gradient(twin.x, u)
        spans = [block.span for block in own.inputs]
        if any(
            float(gap(narrow, wide)[s].max()) > FEW * pair.tolerance * largest(narrow[s])
            for s in spans
            if s.stop > s.start
        ):
            return []
        del narrow, wide
        arithmetic, noise = find_arithmetic(twin, short_steps=pair.short_steps)
        wider = GradientAndTruth(
            pair.truth, pair.truth, None, arithmetic, pair.max_error, pair.short_steps, in_float64=True
        )
        pair.truth.noises[pair.short_steps or arithmetic.quantises] = noise
        readings = (
            read_projections(wider, self.request.point.seed)
            if self.request.projected
            else [summed_up(r) for r in read_inputs(wider)]
        )
        return [self.detailed(wider, reading) for reading in readings]


def measure_derivative(worker: WorkerState, request: MeasureDerivative) -> Derivative:
    probe = _Probe(worker, request)
    if request.point.wrappers.frozen and not worker.op_at(request.point).checked:
        return Derivative()
    own = measured(worker, probe.point)
    if request.projected:
        forget(worker)  # the op needs the memory
    vector_op = own.vector_op
    if not bool(vector_op.y.isfinite().all()):
        return Derivative(forward_finite=False)
    inputs = zip(vector_op.slots, vector_op.inputs, strict=True)
    empty = tuple(slot.name for slot, block in inputs if not block.size * len(vector_op.y))
    if len(empty) == len(vector_op.inputs):
        return Derivative(empty=empty)
    pair = probe.pair(own)
    gradient = vector_op.pull(vector_op.x, signed(vector_op.y, 0))[1]
    if bool(gradient.isfinite().all()) and not request.projected:
        gradient = own.analytic.double().sum(1)
    if not bool(gradient.isfinite().all()):
        return Derivative(non_finite=examine_non_finite(pair, gradient))
    del gradient
    if not request.projected and (spread := find_unrepeatable(pair)):
        return Derivative(unrepeatable=spread)
    readings = probe.read(pair)
    coarse = NEGLIGIBLE * pair.tolerance > request.max_error or any(
        NEGLIGIBLE * reading.uncertainty > pair.tolerance
        # The rounding of its large entries may hide an error in its small ones.
        or pair.arithmetic.format.typical_loss * reading.scale > BEYOND_ROUNDING * reading.least > 0
        for reading in readings
    )
    if pair.witness == "float64" and coarse and not probe.convicted(readings):
        in_float64 = probe.read_twin(pair)
        readings = in_float64 if probe.convicted(in_float64) else readings
    return Derivative(readings=tuple(readings), empty=empty)
