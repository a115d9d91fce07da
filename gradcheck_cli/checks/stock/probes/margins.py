"""How much room a candidate fix has, and which planted errors it would still catch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.calibration import PLANTED_ERRORS
from gradcheck_cli.checks.stock.data import HEADROOM, Margin, MeasureMargins
from gradcheck_cli.numerics.closeness import atols_that_catch
from gradcheck_cli.numerics.excerpt import Excerpt, as_stock_holds
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.ops.tensors import largest, largest_ordinary
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding.tolerances import MANY, NEGLIGIBLE, allowed_error

_LARGEST_ENTRIES = 256  # a planted factor shows first in these
_SKETCHED_INPUTS = 512
_ONLY_ROUNDING = 1e-3  # of the largest entry; in 16 bits, many units of rounding would cover every input


def _largest_entries(analytic: Tensor, numerical: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both matrices at the largest entries, less any that dwarf the rest, as a padded row's do."""
    sizes = analytic.abs()
    by_row = sizes.amax(1)
    sizes[by_row > largest_ordinary(by_row)] = 0
    top = sizes.flatten().topk(min(_LARGEST_ENTRIES, sizes.numel()))
    where = top.indices[top.values > 0]
    return analytic.take(where), numerical.take(where)


def _has_steady_error(jacobians: Jacobians, excerpt: Excerpt, eps: float, allowed: float) -> bool:
    """Whether other steps show the worst entry's error too, and rounding does not explain it."""
    errors = (excerpt.analytic - excerpt.numerical).nan_to_num_(0.0, 0.0, 0.0)
    row, output = divmod(int(errors.abs().argmax()), errors.shape[1])
    error, slopes = float(errors[row, output]), excerpt.analytic[row]
    if abs(error) <= allowed * max(largest(slopes), largest(jacobians.analytic[:, output])):
        return False
    line, little = Line(jacobians.vector_op, int(excerpt.coordinates[row]), output), NEGLIGIBLE * abs(error)
    others = (float(slopes[output]) - line.central(step) for step in (eps / 4, eps / 2))
    bent = np.ptp(line.sample(eps).a) > little  # a kink's error is the same at any step too
    return not bent and all(abs(other - error) < little for other in others)


def _margins(jacobians: Jacobians, eps: float, request: MeasureMargins) -> Iterator[Margin]:
    """Yields the margin of this step at each rtol."""
    excerpt = jacobians.excerpt(eps, stepped=_SKETCHED_INPUTS if request.sketch else None)
    scale, rounding = largest(excerpt.analytic), request.rounding
    only_rounding = min(MANY * jacobians.vector_op.format.eps, _ONLY_ROUNDING) * scale
    errors, plantable = dict.fromkeys(request.rtols, 0.0), []
    for block in jacobians.vector_op.inputs:
        rows = excerpt.of(block)
        analytic, numerical = (as_stock_holds(m.double(), block) for m in (rows.analytic, rows.numerical))
        error, size = (analytic - numerical).abs(), numerical.abs()
        for rtol in request.rtols if error.numel() else ():
            worst = error.sub(size, alpha=rtol / HEADROOM).max().nan_to_num(torch.inf, torch.inf)
            errors[rtol] = max(errors[rtol], float(worst))
        if largest(analytic) > only_rounding:
            plantable.append(_largest_entries(analytic, numerical))
    widens, allowed = (
        max(errors.values()) > Setting().atol / HEADROOM,
        allowed_error(rounding, request.max_error),
    )
    is_steady = widens and _has_steady_error(jacobians, excerpt, eps, allowed)
    spread = None if request.repeats_exactly else max(largest(jacobians.repeat_gaps), rounding.eps * scale)
    for rtol in request.rtols:
        by_input = [atols_that_catch(*pair, rtol, PLANTED_ERRORS).tolist() for pair in plantable]
        planted = dict(zip(PLANTED_ERRORS, map(min, zip(*by_input, strict=True)), strict=False))
        yield Margin(eps, rtol, errors[rtol], is_steady, planted, spread, scale)


def measure_margins(worker: WorkerState, request: MeasureMargins) -> list[Margin]:
    jacobians = cached_jacobians(worker, request.point, repeats_exactly=request.repeats_exactly)
    return [margin for eps in request.steps for margin in _margins(jacobians, eps, request)]
