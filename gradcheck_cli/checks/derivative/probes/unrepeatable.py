"""Looks for a rare race. A Jacobian takes hundreds of backward calls, far more than plain repeats make."""

from __future__ import annotations

import torch

from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, largest, random_signed
from gradcheck_cli.results.model import Finding
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import FLOAT32, Format, coarsest
from gradcheck_cli.rounding.tolerances import lost_update_limit


def find_rare_race(setup: GradientSetup) -> Finding | None:
    """Returns a finding if the backward's Jacobian, measured twice, differs by far more than rounding.

    The second measurement is made only on suspicion: if the first differs from the repeat that gradcheck
    made, or does not give the backward's own result for a dense cotangent.
    """
    if setup.request.projected:
        return None
    jacobians, op = setup.jacobians, setup.op
    earlier, u = [jacobians.analytic], random_signed(op.y, OTHER_DRAW)
    misfit = gap(earlier[0] @ u.to(op.dtype), op.gradient(u))
    if jacobians.repeated_analytic is not None:
        earlier.append(jacobians.repeated_analytic)
        misfit += (earlier[0] - earlier[1]).abs_().amax(1)
    rounding = coarsest(FLOAT32, setup.arithmetic.format)
    sizes = [largest(earlier[0][block.span]) for block in op.inputs]
    # A sum that cancels may vary by as much as it is large.
    floor = rounding.allowance * max(*sizes, largest(op.y) * rounding.eps)
    limits = [max(lost_update_limit(rounding) * size, floor) for size in sizes]
    suspects = [
        index
        for index, part in enumerate(op.by_input(misfit))
        if largest(part) > limits[index] and not setup.is_only_rounding[index]
    ]
    if not suspects:
        return None
    every_output = torch.arange(len(u), device=u.device)
    if jacobians.backward.evaluator is not jacobians.plain:  # only plain calls can show the op's own race
        earlier = [jacobians.plain.rows(every_output).T]
    again = jacobians.plain.rows(every_output).T
    differences = op.by_input(torch.stack([gap(again, other).amax(1) for other in earlier]).amax(0))
    for index in suspects:
        difference, element = differences[index].max(0)
        if limits[index] < float(difference) < torch.inf:
            place = op.place(op.inputs[index].start + int(element))
            return _race(setup.request.point, place, float(difference / sizes[index]), rounding)
    return None


def _race(point: Point, place: Place, relative: float, rounding: Format) -> Finding:
    """Words the finding. The two Jacobians differ most at `place`, by this share of their largest entry."""
    summary = "The backward now and then gives another result, as when an update is lost."
    evidence = [
        f"Measured twice, the Jacobian differs by {percent(relative)} of its largest entry at {place}.",
        "That is far more than rounding, and too rare to show in a few dozen repeats.",
    ]
    return finding(
        "nondeterminism", "race", summary, evidence, point, place, conditions={"limit": rounding.reordering}
    )
