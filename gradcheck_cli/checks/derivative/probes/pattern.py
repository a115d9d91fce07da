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
        return ErrorPattern("zero", 0.0)
    if is_multiple(-1.0):
        # A missing conjugate flips only the entries that mix real and imaginary parts.
        right = ((analytic - slope).abs() <= bar + _FIT * slope.abs()) & (slope.abs() > NOISE_MARGIN * bar)
        return (
            ErrorPattern("conjugate")
            if block.dtype.is_complex and right.any()
            else ErrorPattern("sign", -1.0)
        )
    factor = float((given / true).nanmedian())
    if (len(given) > 1 or block.size == 1) and math.isfinite(factor) and is_multiple(factor):
        return ErrorPattern("factor", factor)
    return ErrorPattern("other")


def _scope(
    factor: float, analytic: Tensor, slope: Tensor, bar: Tensor, bad: Tensor
) -> Literal["all", "elements", "terms"]:
    """Returns what the wrong `factor` applies to: the whole gradient, some elements, or terms of those.

    It is "terms" if one element has both wrong and right entries, for different outputs.
    """
    margin = max(abs(factor), 1.0) * bar + abs(1 - factor) * slope.abs() / 2
    right = ~bad & ((analytic - factor * slope).abs() > margin)  # clearly nearer the truth than the factor
    return "terms" if bool(right[bad.any(1)].any()) else "elements" if bool(right.any()) else "all"


def with_pattern(
    found: Discrepancy, block: Block, analytic: Tensor, slope: Tensor, bar: Tensor, allowed: Tensor
) -> Discrepancy:
    """Adds to one proven error what all wrong entries of its input have in common, and heat maps of them.

    The matrices hold that input's Jacobian by the backward and by finite differences, the error bars of the
    latter, and the error that each entry is allowed.
    """
    error = (analytic - slope).abs().nan_to_num(0.0, 0.0)
    bad = error > torch.clamp(bar + allowed, max=abs(found.slope - found.analytic) / 2 + bar / 2)
    if not bool(bad.any()):
        return found
    errors = error.where(bad, 0.0) / found.scale
    by_element = errors.amax(1).view(*block.shape, -1).amax(-1)
    # One flat entry is only a zero of the Jacobian. A straight-through forward is flat everywhere.
    is_flat = found.pattern.kind == "flat" and not (slope.abs() > 2 * bar + allowed).any()
    pattern = found.pattern if is_flat else _kind(analytic, slope, bar, bad, block)
    if pattern.factor is not None:
        pattern = replace(pattern, scope=_scope(pattern.factor, analytic, slope, bar + allowed, bad))
    wrong, name = by_element > 0, found.place.name
    return replace(
        found,
        pattern=replace(pattern, bad=int(wrong.sum()), of=wrong.numel(), border=_only_on_border(wrong)),
        input_map=tensor_map(by_element, name),
        jacobian_map=error_map(errors, f"elements of {name}", "output elements"),
    )
