"""Moves many input elements at once, and traces a disagreement in the outputs' change back to one output.

For a move d, finite differences give the outputs' change J d. The backward gives u . J for a cotangent u. So
both give u . J d, and one number compares the two.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Direction
from gradcheck_cli.checks.derivative.probes.setup import GradientSetup
from gradcheck_cli.numerics.directional import Change, change_per_step
from gradcheck_cli.numerics.noise import ROUNDING_SIGMA
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64
from gradcheck_cli.rounding.tolerances import NEARLY_ALL, NEGLIGIBLE, NOISE_MARGIN, noise_bound

_SAMPLE = 2**16  # outputs, from which the typical roughness is read
_STEPS = {FLOAT64: (1e-6, 1e-4, 1e-8, 1e-2), FLOAT32: (1e-3, 1e-2, 1e-4, 0.1)}
_STEPS_FOR_16_BITS = (0.03, 0.1, 0.25)


@dataclass(frozen=True)
class Move:
    """A small move d of the inputs, and the change J d that it makes in the outputs."""

    step: float  # its length, relative to the direction's
    d: Tensor
    change: Change
    weights: Tensor  # for each output: 1, or less if its change is much less certain than most


def vector_of(op: VectorOp, direction: Direction) -> Tensor:
    """Returns dx/dt, where t is the shift or the relative scaling of the direction's inputs."""
    vector = torch.zeros_like(op.x)
    for slot, block in zip(op.slots, op.inputs, strict=True):
        if slot.name in direction.inputs:
            x = op.x[block.span]
            vector[block.span] = x if direction.kind == "scale" else x.isfinite()
    return vector.nan_to_num_(0.0, 0.0, 0.0)  # an infinite input stays


def steps_to_try(setup: GradientSetup) -> Sequence[float]:
    """Returns relative steps that may suit the dtype of the differenced forward, the likeliest first."""
    return _STEPS.get(setup.oracle.format, _STEPS_FOR_16_BITS)[: 1 if setup.short_steps else None]


def output_change(oracle: VectorOp, d: Tensor, start: int, u: Tensor | None = None) -> Change:
    """Measures J d by finite differences, for a move d of the input elements from `start` on.

    Given a cotangent, it measures only u . J d, which takes fewer passes over the outputs.
    """
    span, x = slice(start, start + len(d)), oracle.x.clone()

    def change_at(multiple: int) -> Tensor:
        torch.add(oracle.x[span], d, alpha=multiple, out=x[span])
        change = oracle.values(x).sub_(oracle.y)
        return change if u is None else u @ change.nan_to_num_(0.0, 0.0, 0.0)

    return change_per_step(change_at)


def _output_weights(roughness: Tensor, among: Tensor | None) -> Tensor:
    """Returns a weight up to 1 for each output, so that a kink or a noisy output cannot drown the others.

    `roughness` bounds the error of each one's finite difference. Outputs outside the mask `among` get 0.
    """
    sample = roughness if among is None else roughness[among]
    sample = sample[:: max(1, len(sample) // _SAMPLE)]
    sample = sample[(sample > 0) & sample.isfinite()].sort().values
    usual = float(sample[int(NEARLY_ALL * (len(sample) - 1))]) if len(sample) else sys.float_info.min
    weights = torch.div(NOISE_MARGIN * usual, roughness).clamp_(max=1.0)
    return weights if among is None else weights.mul_(among)


def best_move(
    setup: GradientSetup,
    direction: Tensor,
    start: int,
    steps: Sequence[float],
    among: Tensor | None = None,
    least_slope: float = 0.0,
) -> Move:
    """Tries these steps along a direction, and returns the one that measures the outputs' change best.

    The direction covers the input elements from `start` on. `among` marks the outputs that count, if not all.
    Where the change cancels to nothing, its error is taken relative to `least_slope`.
    """
    oracle, span = setup.oracle, slice(start, start + len(direction))
    best: tuple[float, Move] | None = None
    for step in steps:
        moved = oracle.x.clone()
        moved[span].add_(direction, alpha=step)
        d = (oracle.round(moved)[span] - oracle.x[span]).nan_to_num_(0.0)  # an infinite input stays
        del moved
        change = output_change(oracle, d, start)
        weights = _output_weights(change.roughness, among)
        signal = max(float((weights * change.value).norm()), step * least_slope)
        # A lone output, such as a loss, can be smoother than its own rounding by chance.
        rounding = ROUNDING_SIGMA * float((oracle.y_spacing * weights).norm())
        relative_error = max(change.sigma(weights), rounding) / signal if signal else math.inf
        if best is None or relative_error < best[0]:
            best = relative_error, Move(step, d, change, weights)
        if noise_bound(relative_error) < NEGLIGIBLE * setup.tolerance:
            break
    assert best is not None
    return best[1]


def bisect_sum(sum_over: Callable[[int, int], float], count: int, total: float) -> int:
    """Returns the index of a large term in a sum of `count`, by keeping the half with more of it each time.

    `sum_over(low, high)` measures the sum of the terms in that range.
    """
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        first = sum_over(low, middle)
        if abs(first) >= abs(total - first):
            high, total = middle, first
        else:
            low, total = middle, total - first
    return low


def find_disagreeing_output(
    op: VectorOp, measured: Tensor, u: Tensor, predict: Callable[[Tensor], Tensor], guess: int | None = None
) -> int:
    """Returns an output that adds much to the disagreement between finite differences and the backward.

    `measured` has a value for each output, and `predict` turns the gradient for a cotangent u into the
    backward's value of u . measured. Each halving of the outputs costs a backward, so a `guess` that
    accounts for the whole disagreement is taken at once.
    """

    def disagreement(low: int, high: int) -> float:
        """Returns the measured change minus the predicted one, for this range of outputs."""
        part = torch.zeros_like(u)
        part[low:high] = u[low:high]
        return float(u[low:high] @ measured[low:high] - predict(op.gradient(part)))

    total = disagreement(0, len(u))
    if guess is not None and abs(disagreement(guess, guess + 1) - total) < NEGLIGIBLE * abs(total):
        return guess
    return bisect_sum(disagreement, len(u), total)
