"""Tells when torch's own backward is right, and has only lost its digits in a narrow dtype.

In float32, the gradient of (exp(x) - 1) / x near zero is a difference of two huge terms, and may have the
wrong sign. Nobody wrote that backward, and its error stays the same at neighbouring inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.rounding import Grid, RoundedRun, exact_bits
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE, noise_bound
from gradcheck_cli.torch_internals.autograd import is_built_in

_RUNS = 8


def is_lost_to_rounding(
    setup: GradientSetup,
    output: int,
    read: Callable[[Tensor], Tensor],
    analytic: float,
    slope: float,
    bar: float,
) -> bool:
    """Whether rounding explains why the backward gives `analytic` where the forward has `slope` ± `bar`.

    `read` takes that number from the output's gradient. The float64 run must give the slope, and must stray
    as far once each of its steps is rounded. A backward that someone wrote is never excused so: keeping a
    long sum in 16 bits would pass this test, and is a bug.
    """
    if setup.wider != "float64":
        return False
    op, wide, error = setup.op, setup.oracle, abs(analytic - slope)
    exact = float(read(wide.gradient_of(output)))
    if not abs(exact - slope) <= bar + NEGLIGIBLE * error:
        return False
    if not all(map(is_built_in, graph_nodes(op.call(op.tensors_at(op.x))))):
        return False
    bits = exact_bits(op.format)
    with wide.ignoring_errors():
        grids = (Grid(op.format, bits, bits, seed, moves_one=True) for seed in range(_RUNS))
        strays = np.array([float(read(_rounded_gradient(wide, output, grid))) - exact for grid in grids])
        return error <= noise_bound(float(np.sqrt(np.mean(strays**2)))) < np.inf
    return False


def _rounded_gradient(op: VectorOp, output: int, grid: Grid) -> Tensor:
    """Returns one output's gradient from a run in which each operator's result is rounded to the grid."""

    def gradients(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        return op.op.backward(op.call(tensors), [tensors[at] for at in op.op.checked], cotangents)

    return op.flatten(
        RoundedRun(grid, widens=False).run(gradients, op.tensors, op.cotangents(op.one_hot(output)))
    )
