"""Compares one call of the op with its reference, in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import Compare, Compared
from gradcheck_cli.checks.reference.probes.comparison import ReferenceComparison
from gradcheck_cli.checks.reference.probes.pair import OpAndReference
from gradcheck_cli.checks.reference.probes.sides import Sides, working_format
from gradcheck_cli.numerics.error_bars import ErrorBars
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.tensors import as_real
from gradcheck_cli.ops.worker_state import WorkerState


def _misfit(pair: OpAndReference, theirs: Sequence[Tensor]) -> str | None:
    for at, exact in zip(pair.shared, theirs, strict=True):
        if as_real(own := pair.outputs[at]).shape != exact.shape:
            name = pair.pairing.name(at)
            return f"The {name} has the shape {list(own.shape)}, and the reference's has {list(exact.shape)}."
    return None


def compare(worker: WorkerState, request: Compare) -> Compared:
    pair, arithmetic, seed = (
        OpAndReference(worker, request.point),
        request.arithmetic.format,
        request.point.seed,
    )
    # An output that has no gradient, such as a quantised copy, says nothing of how the others are computed.
    involved = [
        *(pair.outputs[at] for at in pair.differentiable),
        *(pair.tensors[at] for at in pair.op.checked),
    ]
    rounding = working_format(involved, arithmetic)
    before = generator_states(worker.device)
    try:
        if misfit := _misfit(pair, pair.line_up()):
            return Compared(rounding, misfit=misfit)
        bars = ErrorBars(pair.plain, pair.tensors, pair.cotangents, rounding, request.max_error, seed)
        detached = pair.detached_outputs()
    except Exception as error:
        return Compared(rounding, reference_failure=worker.survivable(error))
    draws = request.point.wrappers.pinned or generator_states(worker.device) != before
    own = pair.own_results(pair.tensors, pair.cotangents)
    sides = Sides(pair.plain, pair.tensors, pair.cotangents, own, pair.labels, pair.own_results)
    comparison = ReferenceComparison(
        rounding,
        request.max_error,
        seed,
        not arithmetic.is_eight_bit,
        request.step_bits,
        request.skip_confirmation,
    )
    return replace(
        comparison.of(sides, bars),
        lacking=tuple(pair.pairing.name(at) for at in range(len(pair.outputs)) if at not in pair.shared),
        surplus=pair.pairing.surplus,
        detached=detached,
        reference_draws=draws,
    )
