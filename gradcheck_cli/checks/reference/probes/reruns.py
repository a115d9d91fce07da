"""Runs the kernel again on slightly other inputs. Its rounding errors then change, and a fault stays."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.probes.bias import total_size
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import around
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.numerics.rounding import as_numbers, bits_of
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, OTHER_DRAW, as_real, random_signed, tensors_among
from gradcheck_cli.rounding.formats import Format, format_of
from gradcheck_cli.rounding.tolerances import GROSS_ERROR
from gradcheck_cli.torch_internals import (
    intercepting_operators,
    is_overload,
    run_kernel_intercepted,
    run_operator,
)

Pairs = list[tuple[Tensor, Tensor]]  # each result, and its truth

NOISE_DRAWS = 8
_KEPT_SHARE = 1 / 8  # of a thinned cotangent's rows, and of the entries in them


@dataclass(frozen=True)
class OwnNoise:
    """The kernel's error in each entry of one result, over several draws."""

    mean: Tensor
    sigma: Tensor


def _times(tensor: Tensor, factors: Tensor) -> Tensor:
    return (tensor * factors if tensor.is_complex() else tensor.double() * factors).to(tensor.dtype)


def _thinned(cotangent: Tensor, seed: int) -> Tensor:
    """Returns the cotangent with most of its rows, and most entries in the others, set to zero."""

    def kept(like: Tensor, seed: int) -> Tensor:
        return random_signed(like, seed).abs() > LARGEST_SIGNED - _KEPT_SHARE

    rows = kept(cotangent[..., :1], seed + 1) if cotangent.dim() > 1 else True
    return _times(cotangent, kept(cotangent, seed) & rows)


def _with_truth(sides: Sides, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Pairs:
    """Returns each of the kernel's results with its truth, or none if a side does not take these inputs."""
    if not (sides.rerun and (results := attempt(partial(sides.rerun, tensors, cotangents)))):
        return []
    truths = attempt(lambda: sides.plain.in_float64(tensors, cotangents)) or []
    pairs = list(zip(as_numbers(results), truths, strict=False))
    fits = len(pairs) == len(sides.results) and all(
        own is None or given.shape == truth.shape == as_real(own).shape
        for (given, truth), own in zip(pairs, sides.results, strict=True)
    )
    return pairs if fits else []


def on_shrunk_inputs(sides: Sides, relative: float, draw: int) -> Pairs:
    """Returns the results on inputs and cotangents that have each shrunk by up to this share."""
    seed = sides.seed + draw
    cotangents = [
        _times(u, 1 - relative * random_signed(u, seed * 1009 + OTHER_DRAW + at).abs() / LARGEST_SIGNED)
        for at, u in enumerate(sides.cotangents)
    ]
    return _with_truth(sides, nudged(sides.tensors, relative, seed), cotangents)


def own_noise(sides: Sides, rounding: Format, positions: Collection[int]) -> dict[int, OwnNoise]:
    """Measures those results, if it can. The inputs move just enough for this format to round them anew."""
    reach = min(2.0 ** (3 - bits_of(rounding)), GROSS_ERROR / 2)
    sums: dict[int, Any] = dict.fromkeys(positions, 0.0)
    squares, found = sums.copy(), {}
    for draw in range(1, NOISE_DRAWS + 1):
        if not (positions and (pairs := on_shrunk_inputs(sides, reach * (1 + draw / NOISE_DRAWS) / 2, draw))):
            return {}
        for at in positions:
            errors = (pairs[at][0] - pairs[at][1]).nan_to_num_(0.0, 0.0, 0.0)
            sums[at], squares[at] = sums[at] + errors, squares[at] + errors**2
    for at in positions:
        mean = sums[at] / NOISE_DRAWS
        sigma = ((squares[at] - mean * sums[at]) / (NOISE_DRAWS - 1)).clamp_(min=0).sqrt_()
        found[at] = OwnNoise(mean, torch.maximum(sigma, around(sigma)))
    return found


def errors_of_short_sums(sides: Sides) -> list[float]:
    """Returns each result's relative error when most of the cotangent is zero, or none.

    A sum that is kept in too few bits then has few terms, and loses little.
    """
    cotangents = [_thinned(u, sides.seed + OTHER_DRAW) for u in sides.cotangents]
    if not any(u.any() for u in as_numbers(cotangents)):
        return []
    pairs = _with_truth(sides, sides.tensors, cotangents)
    return [total_size(given - truth) / (total_size(truth) or math.inf) for given, truth in pairs]


def eight_bit_formats(sides: Sides) -> list[Format]:
    """Returns those in which the kernel hands any tensor to torch, or gets one, the finest first."""
    seen: set[torch.dtype] = set()

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_among(args)
        if tensors and is_overload(func) and func.namespace not in ("aten", "prim", "prims"):
            result = run_kernel_intercepted(handle, func, tensors, args, kwargs)
        else:
            result = run_operator(func, args, kwargs)
        seen.update(tensor.dtype for tensor in tensors_among(tensors, result))
        return result

    if rerun := sides.rerun:
        with intercepting_operators(handle):
            attempt(lambda: rerun(sides.tensors, sides.cotangents))
    formats = [format_of(str(dtype)) for dtype in seen if dtype.is_floating_point and dtype.itemsize == 1]
    # One with fewer than two bits after the point holds the scales of blocks, or packed numbers.
    return sorted((each for each in formats if each.eps <= 1 / 4), key=lambda each: (each.eps, each.name))
