"""The derivative probe at one set of inputs. It goes through these stages until one proves an error:

1. Are the outputs and the gradients finite, and does the backward repeat itself?
2. Does each entry of the Jacobian match its finite difference? For a large op, does a random projection?
3. If a kink or a zero left that unclear, does it match at inputs a little way off?
4. Do sums of entries match, when whole inputs are shifted or scaled?
5. If the op's dtype is too coarse to show a small error, does its float64 run have one?
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from gradcheck_cli.checks.derivative.data import Derivative, InputResult, MeasureDerivative
from gradcheck_cli.checks.derivative.judge import diagnose_errors
from gradcheck_cli.checks.derivative.probes.arithmetic import find_arithmetic
from gradcheck_cli.checks.derivative.probes.dense import UNCLEAR, check_every_entry
from gradcheck_cli.checks.derivative.probes.non_finite import find_non_finite_gradient, non_finite_forward
from gradcheck_cli.checks.derivative.probes.projection import check_projections
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.derivative.probes.sums import check_sums
from gradcheck_cli.checks.derivative.probes.unrepeatable import find_rare_race
from gradcheck_cli.checks.derivative.probes.wider import outputs_match, wider_op
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import cached_jacobians, drop_cached_jacobians, jacobians_of
from gradcheck_cli.ops.tensors import OTHER_DRAW, all_finite, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import FLOAT64
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, LIMIT_MARGIN, NEGLIGIBLE

# A move off kinks, relative to each input's size: past any finite-difference step, and many roundings long.
_MOVE_IN_STEPS, _MOVE_IN_ULPS, _FARTHEST_MOVE = 4, 16, 0.25


def measure_derivative(worker: WorkerState, request: MeasureDerivative) -> Derivative:
    """Returns what finite differences say of each input's gradient, or why they can say nothing."""
    if request.projected:  # it makes too few calls to gain from vmap
        request = replace(request, point=request.point.unbatched())
    point = request.point
    if point.wrappers.frozen and not worker.op_at(point).checked:
        return Derivative(point.seed)  # every input is frozen
    jacobians = cached_jacobians(worker, point)
    if request.projected:
        drop_cached_jacobians(worker)  # the op needs the memory
    op = jacobians.vector_op
    if not all_finite(op.y):
        return Derivative(point.seed, findings=(non_finite_forward(point),))
    empty = tuple(
        slot.name for slot, block in zip(op.slots, op.inputs, strict=True) if 0 in (block.size, len(op.y))
    )
    if len(empty) == len(op.inputs):
        return Derivative(point.seed, empty=empty)
    setup = _set_up(worker, request, jacobians)
    if fault := find_non_finite_gradient(setup) or find_rare_race(setup):
        return Derivative(point.seed, findings=(fault,))
    results = _by_projections(worker, setup) if request.projected else _by_entries(worker, setup)
    if not _has_error(results):
        results = check_sums(setup, results)
    if not _has_error(results) and _may_hide_an_error(setup, results):
        results = _errors_in_float64(setup) or results
    findings = diagnose_errors(point, (each.error for each in results if each.error), request.max_error)
    return Derivative(point.seed, tuple(results), tuple(findings), empty)


def _has_error(results: Sequence[InputResult]) -> bool:
    return any(result.error for result in results)


def _set_up(worker: WorkerState, request: MeasureDerivative, jacobians: Jacobians) -> GradientSetup:
    """Pairs the op's backward with the forward whose finite differences it must match.

    That is the op's own, unless a float64 one gives the same outputs here, since that has far less noise.
    """
    setup, point = GradientSetup(request, jacobians), request.point
    if (source := request.wider_forward.best) is None:
        return setup
    in_float64 = wider_op(worker, point, setup.op, source)
    if in_float64 and outputs_match(jacobians, in_float64, short_steps=setup.noise_nearby_only):
        if source == "reference":  # nothing has shown that it can be captured in a CUDA graph
            point = point.without_cuda_graph()
        setup.use_oracle(jacobians_of(worker, point, in_float64), source)
    return setup


def _by_entries(worker: WorkerState, setup: GradientSetup) -> list[InputResult]:
    """Checks every entry, and again a little way off if some element lies on a kink or a gradient is zero.

    A gradient that is zero here, such as one multiplied by an input that is zero, may be wrong nearby.
    """
    here = check_every_entry(setup)
    results = [each.summary for each in here]
    is_unclear = any(each.summary.is_zero or each.on_kinks.any() for each in here)
    if _has_error(results) or not is_unclear or not (moved := _at_inputs_nearby(worker, setup)):
        return results
    return [first.merged_with(second) for first, second in zip(here, check_every_entry(moved), strict=True)]


def _by_projections(worker: WorkerState, setup: GradientSetup) -> list[InputResult]:
    """Checks random projections, and again a little way off if kinks left one unclear or a gradient is zero.

    The gradient of a matrix is zero while the next one is, as when LoRA starts, whatever its backward does.
    """
    results = check_projections(setup, setup.request.suspects)
    is_unclear = any(result.uncertainty > UNCLEAR or result.in_doubt for result in results)
    zero = [result.place.name for result in results if result.is_zero]
    if _has_error(results) or not (is_unclear or zero) or not (moved := _at_inputs_nearby(worker, setup)):
        return results
    if is_unclear:
        return check_projections(moved)
    nearby = {r.place.name: r for r in check_projections(moved, only=zero) if r.error or not r.is_zero}
    return [nearby.get(result.place.name, result) for result in results]


def _at_inputs_nearby(worker: WorkerState, setup: GradientSetup) -> GradientSetup | None:
    """Returns the same op with each input moved a little at random, or None if it cannot be run there.

    The moved inputs almost surely lie on no kink and no zero.
    """
    if setup.short_steps:  # the op has crashed away from its inputs
        return None
    op, point = setup.op, setup.request.point
    oracle_format = FLOAT64 if setup.wider else setup.arithmetic.format
    distance = max(_MOVE_IN_STEPS * oracle_format.shift_above_noise, _MOVE_IN_ULPS * op.format.eps)
    distance = min(distance, _FARTHEST_MOVE)  # relative to each element's size, which is `op.unit`
    shift = random_signed(op.x, point.seed + 1) * distance * op.unit
    # If that gives NaN or infinity, as log and sqrt do below zero, the second try moves away from zero.
    away_from_zero = shift.abs() * torch.where(op.x < 0, -1, 1)
    for move in (shift, away_from_zero):
        x = op.round(op.x + move)
        if all(map(all_finite, op.values_and_gradient(x, random_signed(op.y, 0)))):
            nearby = _set_up(worker, setup.request, jacobians_of(worker, point, op.moved_to(x)))
            nearby.distance_moved = distance
            return nearby
    return None


def _may_hide_an_error(setup: GradientSetup, results: Sequence[InputResult]) -> bool:
    """Whether the op has a float64 run that could show an error which its own dtype's rounding excuses.

    That is so if rounding is allowed far more than `max_error`, as in 16 bits, or if the rounding of an
    input's large entries is enough to swamp its small ones.
    """
    rounding = setup.arithmetic.format.typical_error
    is_swamped = any(rounding * r.largest_entry > BEYOND_ROUNDING * r.small_entry > 0 for r in results)
    return setup.wider == "float64" and (is_swamped or NEGLIGIBLE * setup.tolerance > setup.request.max_error)


def _errors_in_float64(setup: GradientSetup) -> list[InputResult] | None:
    """Checks the op's float64 run, and returns the results if they prove an error.

    That error is the narrow run's too only if both give the same gradient: they may be different kernels.
    """
    u = random_signed(setup.op.y, OTHER_DRAW)
    narrow, wide = (each.by_input(each.gradient(u)) for each in (setup.op, setup.oracle))
    if relative_difference(narrow, wide) > LIMIT_MARGIN * setup.tolerance:
        return None
    arithmetic = find_arithmetic(setup.oracle_jacobians, short_steps=setup.short_steps)
    wider_forward = replace(setup.request.wider_forward, arithmetic=arithmetic)
    request = replace(setup.request, wider_forward=wider_forward, with_resolution=False)
    setup = GradientSetup(request, setup.oracle_jacobians)
    setup.in_float64 = True
    results = check_projections(setup) if request.projected else [r.summary for r in check_every_entry(setup)]
    return results if _has_error(results) else None
