"""Runs the kernel again on slightly other inputs. Its rounding errors then change, and a fault stays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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

_NOISE_DRAWS = 8
_KEPT_SHARE = 1 / 8  # of a thinned cotangent's rows, and of the entries in them


@dataclass(frozen=True)
class OwnNoise:
    """The kernel's error in each entry of one result, over several draws."""

    mean: Tensor
    sigma: Tensor
    draws: int


def _times(tensor: Tensor, factors: Tensor) -> Tensor:
    return (tensor * factors if tensor.is_complex() else tensor.double() * factors).to(tensor.dtype)


def _thinned(cotangent: Tensor, seed: int) -> Tensor:
    """Returns the cotangent with most of its rows, and most entries in the others, set to zero."""

    def kept(like: Tensor, seed: int) -> Tensor:
        return random_signed(like, seed).abs() > LARGEST_SIGNED - _KEPT_SHARE

    rows = kept(cotangent[..., :1], seed + 1) if cotangent.dim() > 1 else True
    return _times(cotangent, kept(cotangent, seed) & rows)


class Reruns:
    def __init__(self, sides: Sides, seed: int) -> None:
        self.sides, self.seed = sides, seed

    def _both(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Returns each result with its truth, or none if either side does not take these inputs."""
        rerun, plain = self.sides.rerun, self.sides.plain
        pairs = rerun and attempt(
            lambda: list(
                zip(
                    as_numbers(rerun(tensors, cotangents)), plain.in_float64(tensors, cotangents), strict=True
                )
            )
        )
        shapes = [None if own is None else as_real(own).shape for own in self.sides.results]
        fits = pairs and all(
            shape is None or given.shape == truth.shape == shape
            for (given, truth), shape in zip(pairs, shapes, strict=True)
        )
        return pairs if pairs and fits else []

    def shrunk(self, relative: float, draw: int) -> list[tuple[Tensor, Tensor]]:
        """Returns the results on inputs and cotangents that have each shrunk by up to this share."""
        seed = self.seed + draw
        cotangents = [
            _times(u, 1 - relative * random_signed(u, seed * 1009 + OTHER_DRAW + at).abs() / LARGEST_SIGNED)
            for at, u in enumerate(self.sides.cotangents)
        ]
        return self._both(nudged(self.sides.tensors, relative, seed), cotangents)

    def own_noise(self, rounding: Format, positions: Collection[int]) -> dict[int, OwnNoise]:
        """Measures those results. The inputs move just enough for this format to round them anew."""
        reach = min(2.0 ** (3 - bits_of(rounding)), GROSS_ERROR / 2)
        sums: dict[int, Any] = dict.fromkeys(positions, 0.0)
        squares = sums.copy()
        for draw in range(1, _NOISE_DRAWS + 1):
            if not (pairs := self.shrunk(reach * (1 + draw / _NOISE_DRAWS) / 2, draw)):
                return {}
            for at in positions:
                errors = (pairs[at][0] - pairs[at][1]).nan_to_num_(0.0, 0.0, 0.0)
                sums[at], squares[at] = sums[at] + errors, squares[at] + errors**2
        found = {}
        for at in positions:
            mean = sums[at] / _NOISE_DRAWS
            sigma = ((squares[at] - mean * sums[at]) / (_NOISE_DRAWS - 1)).clamp_(min=0).sqrt_()
            found[at] = OwnNoise(mean, torch.maximum(sigma, around(sigma)), _NOISE_DRAWS)
        return found

    def errors_of_short_sums(self) -> list[float]:
        """Returns each result's relative error when most of the cotangent is zero, or none.

        A sum that is kept in too few bits then has few terms, and loses little.
        """
        cotangents = [_thinned(u, self.seed + OTHER_DRAW) for u in self.sides.cotangents]
        if not any(bool(as_numbers([u])[0].any()) for u in cotangents):
            return []
        errors = []
        for given, truth in self._both(self.sides.tensors, cotangents):
            error, total = (float(v.abs().nan_to_num_(0.0, 0.0).sum()) for v in (given - truth, truth))
            errors.append(error / total if total else 0.0)
        return errors

    def eight_bit_formats(self) -> list[Format]:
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

        if rerun := self.sides.rerun:
            with intercepting_operators(handle):
                attempt(lambda: rerun(self.sides.tensors, self.sides.cotangents))
        formats = [format_of(str(dtype)) for dtype in seen if dtype.is_floating_point and dtype.itemsize == 1]
        # One with fewer than two bits after the point holds the scales of blocks, or packed numbers.
        return sorted((each for each in formats if each.eps <= 1 / 4), key=lambda each: (each.eps, each.name))
