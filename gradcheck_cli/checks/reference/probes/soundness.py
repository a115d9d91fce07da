"""Holds the reference's own gradient to finite differences in float64."""

from __future__ import annotations

import itertools
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import CheckReference, NotADerivative
from gradcheck_cli.checks.reference.probes.pair import OpAndReference
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.numerics.rounding import as_numbers, widened
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, signed_like, typical
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import MANY

_OFF_TIES = 1e-3  # relative; 16-bit inputs are full of ties
# Relative. Among millions of entries a long step crosses a kink, and a short one drowns in rounding.
_STEPS = (1e-7, 1e-9, 1e-5)
_LEAST_ERROR = 1e-4


def check_reference(worker: WorkerState, request: CheckReference) -> NotADerivative | None:
    pair = OpAndReference(worker, request.point)
    pair.line_up()
    wide = [widened(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in pair.tensors]
    tensors, weights = nudged(wide, _OFF_TIES, OTHER_DRAW), as_numbers(pair.cotangents)
    results = pair.plain.in_float64(tensors, pair.cotangents)
    forward = replace(pair.plain, pulled=())

    # A gradient that is all cancellation is measured against the outputs.
    scale = max(
        (float(results[at].nan_to_num(0.0, 0.0, 0.0).norm()) for at in pair.plain.pulled), default=0.0
    )

    def slope(index: int, direction: Tensor, step: float) -> float:
        ends = [
            forward.in_float64(
                [t + side * direction if at == index else t for at, t in enumerate(tensors)], ()
            )
            for side in (step, -step)
        ]
        pulls = zip(weights, pair.plain.pulled, strict=True)
        changes = (u * (ends[0][at] - ends[1][at]).where(~ends[0][at].isneginf(), 0.0) for u, at in pulls)
        return sum(float(change.sum()) for change in changes) / (2 * step)

    for index, gradient in zip(pair.op.checked, results[pair.count :], strict=False):
        if pair.op.flat.slots[index].name in request.skipped:
            continue
        direction = signed_like([tensors[index]], OTHER_DRAW)[0] * (typical(tensors[index].detach()) or 1.0)
        terms = gradient * as_real(direction)
        analytic = float(terms.sum())
        allowed = max(_LEAST_ERROR, request.max_error) * max(float(terms.norm()), _LEAST_ERROR * scale)
        slopes: list[float] = []
        for step in _STEPS:
            slopes.append(slope(index, direction, step))
            if not abs(slopes[-1] - analytic) > allowed:
                break
        else:
            # Rounding and kinks change with the step, and a wrong gradient does not.
            for first, second in itertools.combinations(slopes, 2):
                if MANY * abs(first - second) < abs(first - analytic):
                    return NotADerivative(pair.op.flat.slots[index].place, analytic, first)
    return None
