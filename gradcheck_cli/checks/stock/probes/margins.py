"""How much room a candidate fix has, and which planted errors it would still catch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.calibration import PLANTED_ERRORS
from gradcheck_cli.checks.stock.data import HEADROOM, Margin, Margins, MeasureMargins
from gradcheck_cli.numerics.closeness import atols_that_catch
from gradcheck_cli.numerics.excerpt import Excerpt, as_stock_holds
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.ops.tensors import largest, largest_ordinary
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding.tolerances import MANY, NEGLIGIBLE

_LARGEST_ENTRIES = 256  # a planted factor shows first in these
_SKETCHED_INPUTS = 512
_ONLY_ROUNDING = 1e-3  # of the largest entry; in 16 bits, many units of rounding would cover every input


def _largest_entries(analytic: Tensor, numerical: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both matrices at the largest entries, less any that dwarf the rest, as a padded row's do."""
    sizes = analytic.abs()
    by_row = sizes.amax(1)
    sizes[by_row > largest_ordinary(by_row)] = 0
    rows = sizes.amax(1).topk(min(_LARGEST_ENTRIES, len(sizes))).indices
    top = sizes[rows].flatten().topk(min(_LARGEST_ENTRIES, len(rows) * sizes.shape[1])).indices
    where = rows[top // sizes.shape[1]], top % sizes.shape[1]
    kept = sizes[where] > 0
    return analytic[where][kept], numerical[where][kept]


def _steady_error(jacobians: Jacobians, excerpt: Excerpt, eps: float, tolerance: float) -> float:
    """Returns the worst entry's error if other steps show it too and rounding does not explain it, else 0."""
    errors = (excerpt.analytic - excerpt.numerical).nan_to_num_(0.0, 0.0, 0.0)
    row, output = divmod(int(errors.abs().argmax()), errors.shape[1])
    error, column = float(errors[row, output]), excerpt.analytic[row]
    if abs(error) <= tolerance * max(largest(column), largest(jacobians.analytic[:, output])):
        return 0.0
    line = Line(jacobians.vector_op, int(excerpt.coordinates[row]), output)
    others = (float(column[output]) - line.central(step) for step in (eps / 4, eps / 2))
    bent = np.ptp(line.sample(eps).a) > NEGLIGIBLE * abs(error)  # a kink's error is the same at any step too
    return (
        abs(error)
        if not bent and all(abs(other - error) < NEGLIGIBLE * abs(error) for other in others)
        else 0.0
    )


def _margins(jacobians: Jacobians, eps: float, request: MeasureMargins) -> list[Margin]:
    rtols, excerpt = (
        request.rtols,
        jacobians.excerpt(eps, stepped=_SKETCHED_INPUTS if request.sketch else None),
    )
    errors, live, scale = [], [], largest(excerpt.analytic)
    for block in jacobians.vector_op.inputs:
        rows = excerpt.of(block)
        analytic, numerical = (as_stock_holds(m.double(), block) for m in (rows.analytic, rows.numerical))
        if not analytic.numel():
            continue
        error, size = (analytic - numerical).abs(), numerical.abs()
        errors.append(torch.stack([error.sub(size, alpha=rtol / HEADROOM).max() for rtol in rtols]))
        # No error can be planted in a gradient that is zero, or is only rounding.
        if largest(analytic) > min(MANY * jacobians.vector_op.format.eps, _ONLY_ROUNDING) * scale:
            live.append(_largest_entries(analytic, numerical))
    worst = (
        torch.stack(errors).nan_to_num(torch.inf, torch.inf).amax(0).tolist()
        if errors
        else [0.0] * len(rtols)
    )
    widens = max(worst) > Setting().atol / HEADROOM
    steady = _steady_error(jacobians, excerpt, eps, request.tolerance) if widens else 0.0
    margins = []
    for rtol, largest_error in zip(rtols, worst, strict=True):
        caught = (
            torch.stack([atols_that_catch(*pair, rtol, PLANTED_ERRORS) for pair in live]).amin(0).tolist()
            if live
            else []
        )
        margins.append(Margin(eps, rtol, max(0.0, largest_error), tuple(caught), steady))
    return margins


def measure_margins(worker: WorkerState, request: MeasureMargins) -> Margins:
    jacobians = cached_jacobians(worker, request.point, repeats_exactly=request.repeats_exactly)
    margins = [margin for eps in request.steps for margin in _margins(jacobians, eps, request)]
    spread = 0.0 if request.repeats_exactly else largest(jacobians.repeat_gaps)
    scale = largest(jacobians.excerpt(request.steps[-1], stepped=_SKETCHED_INPUTS).analytic)
    return Margins(tuple(margins), spread, scale)
