"""What the wrong entries of an input have in common, and where they lie."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern
from gradcheck_cli.numerics.error_maps import error_map, tensor_map
from gradcheck_cli.numerics.vector_op import Block
from gradcheck_cli.rounding.tolerances import NEARLY_ALL, NOISE_MARGIN

_FIT = 0.02  # of the error, that a pattern may leave unexplained


def _only_on_border(bad: Tensor) -> bool:
    """Whether the wrong elements all lie on the edge of the last two axes, as a padding bug leaves them."""
    interior = bad
    for axis in range(max(0, bad.dim() - 2), bad.dim()):
        if bad.shape[axis] > 2:
            interior = interior.narrow(axis, 1, bad.shape[axis] - 2)
    return 2 <= interior.numel() < bad.numel() and not bool(interior.any())


def _kind(analytic: Tensor, slope: Tensor, bar: Tensor, bad: Tensor, block: Block) -> ErrorPattern:
    """Returns whether the entries marked `bad` are zero, negated, conjugated or scaled by one factor."""
    given, true, margin = analytic[bad], slope[bad], bar[bad]

    def is_multiple(factor: float) -> bool:
        near = (given - factor * true).abs() <= abs(factor) * margin + _FIT * abs(1 - factor) * true.abs()
        return float(near.double().mean()) >= NEARLY_ALL

    if float((given == 0).double().mean()) >= NEARLY_ALL:
        return ErrorPattern("zero")
    if is_multiple(-1.0):
        right = ((analytic - slope).abs() <= bar + _FIT * slope.abs()) & (slope.abs() > NOISE_MARGIN * bar)
        # A missing conjugate flips only the entries that mix real and imaginary parts.
        return ErrorPattern("conjugate" if block.dtype.is_complex and bool(right.any()) else "sign")
    factor = float((given / true).nanmedian())
    if (len(given) > 1 or block.size == 1) and math.isfinite(factor) and is_multiple(factor):
        return ErrorPattern("factor", factor)
    return ErrorPattern("other")


def _scope(
    pattern: ErrorPattern, analytic: Tensor, slope: Tensor, bar: Tensor, bad: Tensor
) -> Literal["all", "elements", "terms"]:
    """Returns whether the pattern holds for the whole gradient, some elements, or some of their terms."""
    factor = {"zero": 0.0, "sign": -1.0}.get(pattern.kind, pattern.factor)
    if factor is None:
        return "all"
    margin = max(abs(factor), 1.0) * bar + abs(1 - factor) * slope.abs() / 2
    right = ~bad & ((analytic - factor * slope).abs() > margin)  # clearly nearer the truth than the pattern
    return "terms" if bool(right[bad.any(1)].any()) else "elements" if bool(right.any()) else "all"


def with_pattern(
    discrepancy: Discrepancy, block: Block, analytic: Tensor, slope: Tensor, bar: Tensor, allowed: Tensor
) -> Discrepancy:
    """Adds the pattern and the maps of an input's errors. The matrices cover that input alone."""
    error = (analytic - slope).abs().nan_to_num(0.0, 0.0)
    bad = error > torch.clamp(bar + allowed, max=abs(discrepancy.slope - discrepancy.analytic) / 2 + bar / 2)
    if not bool(bad.any()):
        return discrepancy
    errors = error.where(bad, 0.0) / discrepancy.scale
    by_element = errors.amax(1).view(*block.shape, -1).amax(-1)
    # One flat entry is only a zero of the Jacobian. A straight-through forward is flat everywhere.
    flat = None if bool((slope.abs() > 2 * bar + allowed).any()) else discrepancy.pattern
    pattern = flat or _kind(analytic, slope, bar, bad, block)
    pattern = replace(
        pattern,
        scope=_scope(pattern, analytic, slope, bar + allowed, bad),
        bad=int((by_element > 0).sum()),
        of=by_element.numel(),
        border=_only_on_border(by_element > 0),
    )
    name = discrepancy.place.name
    return replace(
        discrepancy,
        pattern=pattern,
        input_map=tensor_map(by_element, name),
        jacobian_map=error_map(errors, f"elements of {name}", "output elements"),
    )
