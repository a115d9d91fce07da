"""Measures a call's rounding noise by making it again with other rounding and the same true result."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import Difference, difference_between
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import LARGEST_SIGNED, as_real, copies_of, largest, random_signed, typical
from gradcheck_cli.rounding.tolerances import REROUNDING

Gradients = Sequence[Tensor | None]


def backward_rounding(
    gradients: Gradients, backward: Callable[[float], Gradients], tries: int = 1
) -> list[Difference]:
    """Returns how far each gradient moves when only the backward's rounding changes, in up to three tries.

    `backward(factor)` gives the gradients for the cotangents times that factor. A backward is linear, so
    dividing by the factor leaves only rounding. A gradient whose terms cancel altogether changes wholly.
    Entries that overflow are left out, since an infinite noise would excuse anything.
    """
    noise = [Difference() for _ in gradients]
    for factor in (REROUNDING, 1 / REROUNDING, REROUNDING**2)[:tries]:
        for position, (first, again) in enumerate(zip(gradients, backward(factor), strict=False)):
            if first is not None and again is not None and first.shape == again.shape:
                first, again = as_real(first), as_real(again)  # torch cannot divide complex32
                again = (again / factor).where(again.isfinite() & first.isfinite(), first)
                noise[position] = max(noise[position], difference_between(first, again))
    return noise


def gradient_rounding(op: VectorOp, u: Tensor, tries: int = 1) -> list[tuple[float, float]]:
    """Returns, for each input, the size of its gradient for the cotangent u and of its rounding noise."""
    gradients = op.by_input(op.gradient(u))
    noises = backward_rounding(gradients, lambda factor: op.by_input(op.gradient(factor * u)), tries)
    return [(largest(gradient), noise.size) for gradient, noise in zip(gradients, noises, strict=True)]


def nudged(tensors: Sequence[Tensor], relative: float, seed: int) -> list[Tensor]:
    """Returns copies in which each number that requires grad has shrunk by up to `relative` of itself.

    Shrinking keeps signs and zeros, and stays inside a domain such as [-1, 1].
    """
    copies = copies_of(tensors)
    for index, copy in _movable(copies):
        copy.copy_(copy * (1 - relative * random_signed(copy, seed + index).abs() / LARGEST_SIGNED))
    return copies


def shaken(tensors: Sequence[Tensor], relative: float, seed: int, *, zeros: bool = True) -> list[Tensor]:
    """Returns copies in which each number that requires grad has grown or shrunk by about `relative`.

    Negating `relative` moves each to its other side, so two calls cross a kink that the inputs sit on. With
    `zeros`, those move too.
    """
    copies = copies_of(tensors)
    for index, copy in _movable(copies):
        values = as_real(copy)
        shake = relative * random_signed(values, seed * 1009 + index)
        off_zero = shake.abs() * (typical(values) or 1.0) * (1 if relative > 0 else -1) if zeros else 0.0
        values.copy_(torch.where(values == 0, off_zero, values * (1 + shake)))
    return copies


def _movable(tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """Returns the tensors that require grad, detached, with their positions. Expanded ones are left out."""
    return [(at, t.detach()) for at, t in enumerate(tensors) if t.requires_grad and 0 not in t.stride()]
