"""The error of one entry's central difference, against its step."""

from __future__ import annotations

import math

import numpy as np

from gradcheck_cli.numerics.ladder import longest_step
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.results.model import StepCurve
from gradcheck_cli.rounding.tolerances import MANY

_CURVE_POINTS = 16
_SHORTEST, _LONGEST = 1e-11, 0.1  # relative steps between which any test's own lies


def step_curve(
    vector_op: VectorOp, coordinate: int, output: int, scale: float, eps: float | None, *, short_steps: bool
) -> StepCurve | None:
    """Measures the curve in the op's own dtype, since that is what the user's test sees."""
    line = Line(vector_op, vector_op, coordinate, output)
    analytic = line.value_and_slope(0.0)[1]
    unit = float(vector_op.unit[coordinate])
    longest = float(longest_step(vector_op, short_steps=short_steps)[coordinate])
    longest = min(longest, max(_LONGEST, MANY / 2 * vector_op.format.eps) * max(unit, 1))
    shortest = max(2 * vector_op.format.eps, _SHORTEST) * unit
    steps = np.geomspace(min(shortest, eps or shortest), max(longest, eps or longest), _CURVE_POINTS).tolist()
    if eps:
        steps[int(np.abs(np.log(np.array(steps) / eps)).argmin())] = eps
    points = [(step, abs(line.central(step) - analytic) / (scale or 1.0)) for step in steps]
    finite = [(float(f"{step:.3g}"), float(f"{error:.3g}")) for step, error in points if math.isfinite(error)]
    return (
        StepCurve([step for step, _ in finite], [error for _, error in finite], eps)
        if len(finite) > 2
        else None
    )
