"""Holds the reference's own gradient to finite differences in float64."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import CheckReference
from gradcheck_cli.checks.reference.judge import not_a_derivative
from gradcheck_cli.checks.reference.probes.pair import OpAndReference
from gradcheck_cli.numerics.directional import change_per_step
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.numerics.rounding import as_numbers, widened
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, signed_like, typical
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.tolerances import MANY

_OFF_TIES = 1e-3  # relative; 16-bit inputs are full of ties
# Relative. Among millions of entries a long step crosses a kink, and a short one drowns in rounding.
_STEPS = (1e-7, 1e-9, 1e-5)
_LEAST_ERROR = 1e-4


def check_reference(worker: WorkerState, request: CheckReference) -> Finding | None:
    """Returns a finding on the first input along which the reference's gradient is not its slope."""
    pair = OpAndReference(worker, worker.op_at(request.point), request.point)
    wide = [widened(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in pair.tensors]
    tensors, weights = nudged(wide, _OFF_TIES, OTHER_DRAW), as_numbers(pair.cotangents)
    results = pair.plain.in_float64(tensors, pair.cotangents)
    forward = replace(pair.plain, pulled=())
    base = forward.in_float64(tensors, ())
    # A gradient that is all cancellation is measured against the outputs.
    scale = max((float(base[at].nan_to_num(0.0, 0.0, 0.0).norm()) for at in pair.plain.pulled), default=0.0)

    def slope(index: int, direction: Tensor, step: float) -> tuple[float, float]:
        """Returns the slope of the weighted outputs along a direction of one input, and its error bar."""

        def change_at(multiple: int) -> Tensor:
            moved = [t + multiple * step * direction if at == index else t for at, t in enumerate(tensors)]
            outputs = forward.in_float64(moved, ())
            # A masked output stays at minus infinity.
            changes = ((outputs[at] - base[at]).where(~base[at].isneginf(), 0.0) for at in pair.plain.pulled)
            return torch.cat([(u * change).flatten() for u, change in zip(weights, changes, strict=True)])

        change = change_per_step(change_at)
        return float(change.value.sum()) / step, float(change.roughness.norm()) / step

    for index, gradient in zip(pair.op.checked, results[len(base) :], strict=False):
        if pair.op.flat.slots[index].name in request.skipped:
            continue
        direction = signed_like([tensors[index]], OTHER_DRAW)[0] * (typical(tensors[index].detach()) or 1.0)
        terms = gradient * as_real(direction)
        analytic = float(terms.sum())
        allowed = max(_LEAST_ERROR, request.max_error) * max(float(terms.norm()), _LEAST_ERROR * scale)
        slopes = []
        for step in _STEPS:
            slopes.append(slope(index, direction, step))
            if not abs(slopes[-1][0] - analytic) > allowed:
                break
        else:
            value, bar = min(slopes, key=lambda each: each[1])
            if abs(value - analytic) > MANY * bar:
                return not_a_derivative(request.point, pair.op.flat.slots[index].place, analytic, value)
    return None
