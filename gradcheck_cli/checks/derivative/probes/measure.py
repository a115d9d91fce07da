"""The derivative probe at one set of inputs: checks each input, and moves off kinks where they hide it.

The oracle is the forward that is differenced: the op itself, or a float64 version that gives its outputs.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import Derivative, InputReading, MeasureDerivative
from gradcheck_cli.checks.derivative.probes.arithmetic import find_arithmetic
from gradcheck_cli.checks.derivative.probes.dense import DenseReading, check_every_entry
from gradcheck_cli.checks.derivative.probes.details import with_details
from gradcheck_cli.checks.derivative.probes.non_finite import describe_non_finite
from gradcheck_cli.checks.derivative.probes.projection import check_projections
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.derivative.probes.sums import find_wrong_sum
from gradcheck_cli.checks.derivative.probes.unrepeatable import find_unrepeatable
from gradcheck_cli.checks.derivative.probes.wider import is_same_function, wider_op
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import cached_jacobians, drop_cached_jacobians, jacobians_of
from gradcheck_cli.ops.tensors import OTHER_DRAW, all_finite, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, LIMIT_MARGIN, MANY, NEGLIGIBLE

_UNCLEAR = GROSS_ERROR / 2  # an uncertainty that is worth moving off a kink for
# A move off kinks, relative to each input's size: past any finite-difference step, and many roundings long.
_MOVE_IN_STEPS, _MOVE_IN_ULPS, _FARTHEST_MOVE = 4, 16, 0.25


def measure_derivative(worker: WorkerState, request: MeasureDerivative) -> Derivative:
    """Returns what finite differences say of each input's gradient, or why they can say nothing."""
    if request.point.wrappers.frozen and not worker.op_at(request.point).checked:
        return Derivative()  # every input is frozen
    probe = _DerivativeProbe(worker, request)
    jacobians = cached_jacobians(worker, probe.point)
    if request.projected:
        drop_cached_jacobians(worker)  # the op needs the memory
    op = jacobians.vector_op
    if not all_finite(op.y):
        return Derivative(forward_finite=False)
    empty = tuple(
        slot.name for slot, block in zip(op.slots, op.inputs, strict=True) if 0 in (block.size, len(op.y))
    )
    if len(empty) == len(op.inputs):
        return Derivative(empty=empty)
    setup = probe.set_up(jacobians)
    gradient = op.vjp(op.x, random_signed(op.y, 0))[1]
    if all_finite(gradient) and not request.projected:
        # The Jacobian's one-hot cotangents can give 0 * inf where a random one does not. A sum keeps the NaN.
        gradient = jacobians.analytic.double().sum(1)
    if not all_finite(gradient):
        return Derivative(non_finite=describe_non_finite(setup, gradient))
    del gradient
    # A race too rare for plain repeats shows among the many backward calls of a whole Jacobian.
    if not request.projected and (spread := find_unrepeatable(setup)):
        return Derivative(unrepeatable=spread)
    return Derivative(readings=tuple(probe.check(setup)), empty=empty)


class _DerivativeProbe:
    def __init__(self, worker: WorkerState, request: MeasureDerivative) -> None:
        self.worker, self.request, self.seed = worker, request, request.point.seed
        self.point = request.point.unbatched() if request.projected else request.point

    def set_up(self, jacobians: Jacobians) -> GradientSetup:
        """Pairs the op with its oracle: the wider forward if it matches at these inputs, or else itself."""
        request, kind = self.request, self.request.wider_forward.best
        setup = GradientSetup(
            jacobians,
            jacobians,
            None,
            request.wider_forward.arithmetic,
            request.max_error,
            request.point.execution.short_steps,
            with_resolution=request.with_resolution,
        )
        wider = kind and wider_op(self.worker, request.point, setup.op, kind)
        if wider and is_same_function(jacobians, wider, short_steps=setup.measures_noise_nearby):
            point = self.point if kind == "float64" else self.point.without_graph()
            setup.oracle_jacobians, setup.wider = jacobians_of(self.worker, point, wider), kind
        return setup

    def check(self, setup: GradientSetup) -> list[InputReading]:
        """Checks entries or projections, then sums, then the float64 run, as far as the first proof."""
        readings = self._by_projections(setup) if self.request.projected else self._by_entries(setup)
        if not self._any_proven(readings) and (found := find_wrong_sum(setup, readings, self.seed)):
            blamed = next(reading for reading in readings if reading.place.name == found.place.name)
            if not found.may_be_jumps:
                return [self._detailed(setup, replace(blamed, discrepancy=found))]
            readings = [replace(each, doubts=1) if each is blamed else each for each in readings]
        if setup.wider == "float64" and not self._any_proven(readings) and _is_coarse(setup, readings):
            in_float64 = self._in_float64(setup)
            return in_float64 if self._any_proven(in_float64) else readings
        return readings

    def _any_proven(self, readings: list[InputReading]) -> bool:
        return any(reading.proven_error(self.request.max_error) for reading in readings)

    def _detailed(self, setup: GradientSetup, reading: InputReading) -> InputReading:
        """Adds to a proven error what helps in mending it."""
        if found := reading.proven_error(self.request.max_error):
            return replace(reading, discrepancy=with_details(setup, found, self.request))
        return reading

    def _by_entries(self, setup: GradientSetup) -> list[InputReading]:
        """Checks every entry. Elements that a kink leaves unclear are checked again a little way off."""
        first = check_every_entry(setup)
        readings = [self._detailed(setup, reading.summed_up()) for reading in first]
        unclear = [_unclear_elements(setup, reading) for reading in first]
        # A gradient that vanishes here, such as one multiplied by an input that is zero, may not nearby.
        worth_moving = any(bool(mask.any()) for mask in unclear) or any(reading.zero for reading in readings)
        if self._any_proven(readings) or not worth_moving or (moved := self._moved(setup)) is None:
            return readings
        return [
            self._detailed(moved, there.summary)
            if self._any_proven([there.summary])
            else _clearer_of(here, there, mask).summed_up()
            for here, there, mask in zip(first, check_every_entry(moved), unclear, strict=True)
        ]

    def _by_projections(self, setup: GradientSetup) -> list[InputReading]:
        """Checks random projections. If kinks leave one unclear, it checks them a little way off instead."""
        readings = check_projections(setup, self.seed, self.request.suspects)
        unclear = any(reading.uncertainty > _UNCLEAR or reading.doubts for reading in readings)
        if not self._any_proven(readings) and unclear and (moved := self._moved(setup)):
            setup, readings = moved, check_projections(moved, self.seed)
        return [self._detailed(setup, reading) for reading in readings]

    def _moved(self, setup: GradientSetup) -> GradientSetup | None:
        """Returns the same op at inputs a little way off any kink, or None if it is not finite there."""
        op, noisiest = setup.op, FLOAT64 if setup.wider else setup.arithmetic.format
        distance = min(
            max(_MOVE_IN_STEPS * noisiest.clear_shift, _MOVE_IN_ULPS * op.format.eps), _FARTHEST_MOVE
        )
        shift = random_signed(op.x, self.seed + 1) * distance * op.unit
        # If that leaves the domain, its edge is most likely at zero.
        outward = shift.abs() * torch.where(op.x < 0, -1, 1)
        for candidate in () if setup.short_steps else (shift, outward):
            x = op.round(op.x + candidate)
            if all(map(all_finite, op.values_and_gradient(x, random_signed(op.y, 0)))):
                jacobians = jacobians_of(self.worker, self.point, op.moved_to(x))
                return replace(self.set_up(jacobians), moved=distance)
        return None

    def _in_float64(self, setup: GradientSetup) -> list[InputReading]:
        """Checks the op's float64 run, if its gradient is the same. An error in both is no rounding."""
        u, sizes = random_signed(setup.op.y, OTHER_DRAW), [block.size for block in setup.op.inputs]
        gradients = (each.gradient(u).split(sizes) for each in (setup.op, setup.oracle))
        if relative_difference(*gradients) > LIMIT_MARGIN * setup.tolerance:
            return []
        wide = setup.oracle_jacobians
        arithmetic = find_arithmetic(wide, short_steps=setup.short_steps)
        setup = GradientSetup(
            wide, wide, None, arithmetic, setup.max_error, setup.short_steps, in_float64=True
        )
        if self.request.projected:
            return [self._detailed(setup, reading) for reading in check_projections(setup, self.seed)]
        return [self._detailed(setup, reading.summed_up()) for reading in check_every_entry(setup)]


def _is_coarse(setup: GradientSetup, readings: list[InputReading]) -> bool:
    """Whether the op's own dtype may have hidden an error that its float64 run would show."""
    return NEGLIGIBLE * setup.tolerance > setup.max_error or any(
        NEGLIGIBLE * reading.uncertainty > setup.tolerance
        # The rounding of its large entries may hide an error in its small ones.
        or setup.arithmetic.format.typical_loss * reading.scale > BEYOND_ROUNDING * reading.least > 0
        for reading in readings
    )


def _unclear_elements(setup: GradientSetup, reading: DenseReading) -> torch.Tensor:
    """Marks the elements that are far more uncertain than noise makes the others, as those on a kink are."""
    best = float(reading.uncertainty.min()) if setup.oracle.format != FLOAT64 else 0.0
    return reading.uncertainty > min(_UNCLEAR, MANY * max(setup.tolerance, best))


def _clearer_of(here: DenseReading, there: DenseReading, unclear: torch.Tensor) -> DenseReading:
    """Returns the reading `here`, with what the one at moved inputs adds about its `unclear` elements."""
    if here.summary.zero != there.summary.zero:
        return there if here.summary.zero else here
    resolutions = filter(None, (here.summary.resolution, there.summary.resolution if unclear.any() else None))
    return DenseReading(
        replace(here.summary, resolution=min(resolutions, default=None)),
        here.uncertainty.where(~unclear, here.uncertainty.minimum(there.uncertainty)),
    )
