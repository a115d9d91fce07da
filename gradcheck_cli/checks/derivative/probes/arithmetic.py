"""Finds the narrowest floating-point format that an op computes in, which sets how much error it is allowed.

A float32 op may use fewer bits inside. That shows as a cast that the dispatcher sees, as TF32, or as noise.
"""

from __future__ import annotations

import re
import traceback
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.rerounding import gradient_rounding
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import dense_among, gap, is_inexact, largest, random_signed
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, TF32, Format, coarsest, format_of
from gradcheck_cli.rounding.tolerances import MANY, NOISE_MARGIN
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals import intercepting_operators, is_overload, run_operator
from gradcheck_cli.torch_internals.precision import full_float32

_SENTINEL = 1e30  # larger numbers are masks, not arithmetic
_QUANTISERS = re.compile(r"round|floor|ceil|trunc|frac|remainder|fmod|bucketize|_?fake_quantize")


class _CastSpy:
    """Watches each operator for a cast that loses bits, for rounding to integers, and for large numbers."""

    def __init__(self, declared: Format) -> None:
        self.narrowest = declared
        self.where: str | None = None  # the user's line that casts to it
        self.peak = 1.0  # the largest number that any operator gave
        self.quantises = False

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs one operator, as `__torch_dispatch__` would, and takes note of its results."""
        result = run_operator(func, args, kwargs)
        if not is_overload(func):
            return result
        name = func.overloadpacket.__name__
        if func.is_view or "empty" in name or name.endswith("_like") or name.startswith("new_"):
            return result  # it computes nothing, and may hold garbage
        sources, outputs = (list(filter(is_inexact, dense_among(each))) for each in (args, result))
        self.quantises |= bool(_QUANTISERS.match(name) and sources)
        for output in outputs:
            size = largest(output)
            self.peak = max(self.peak, size) if size < _SENTINEL else self.peak
            made = format_of(str(output.dtype))
            if made.eps > self.narrowest.eps and any(self._loses(source, output) for source in sources):
                frames = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
                self.narrowest, self.where = made, user_frame(reversed(frames))
        return result

    @staticmethod
    def _loses(source: Tensor, output: Tensor) -> bool:
        """Whether the output's dtype cannot hold the source's numbers exactly."""
        narrow = output.dtype.to_real() if output.is_complex() else output.dtype
        real = source.real if source.is_complex() else source
        return bool((real.to(narrow).to(real.dtype) != real).any())


def _uses_tf32(op: VectorOp, u: Tensor) -> bool:
    """Whether turning TF32 off changes the op's outputs or gradients."""
    if op.device.type != "cuda" or op.format != FLOAT32:
        return False
    usual = op.values_and_gradient(op.x, u)
    try:
        with full_float32():
            exact = op.values_and_gradient(op.x, u)
    except RuntimeError as error:
        op.op.carry_on_after(error)  # the op may have no kernel without TF32
        return False
    return any(
        largest(gap(a, b)) > MANY * FLOAT32.eps * largest(b) for a, b in zip(usual, exact, strict=True)
    )


def _relative_noise(jacobians: Jacobians, u: Tensor, *, short_steps: bool) -> float:
    """Returns the most rounding noise in any output or gradient, relative to its size.

    The backward's is measured both as the inputs vary and as the cotangent does, since either may be cast.
    """
    op, noise = jacobians.vector_op, jacobians.noise(short_steps=short_steps)
    source, sigma = NoiseSource.backward(op), torch.zeros_like(op.x)
    sigma[source.followed] = source.measure(short_steps=short_steps).sigma
    levels = [
        max(largest(by_inputs), by_cotangent / NOISE_MARGIN) / size
        for by_inputs, (size, by_cotangent) in zip(op.by_input(sigma), gradient_rounding(op, u), strict=True)
        if size
    ]
    return max([largest(noise.sigma / noise.magnitude), *levels])


def _format_by_cast(jacobians: Jacobians, u: Tensor, cast: Format, *, short_steps: bool) -> Format | None:
    """Returns the format to allow for after a cast, or None if its rounding reaches no output or gradient.

    A cast that only feeds a log must excuse nothing. One in a small term counts as float32 at most.
    """
    if short_steps and cast.is_narrow:
        return cast  # short steps never cross a 16-bit rounding, so they cannot rule it out
    level = _relative_noise(jacobians, u, short_steps=short_steps)
    if level > cast.eps / MANY:
        return cast
    return FLOAT32 if jacobians.vector_op.format == FLOAT64 and level > MANY**2 * FLOAT64.eps else None


def _format_by_noise(jacobians: Jacobians, peak: float, *, short_steps: bool) -> Format:
    """Returns the format that the forward's noise shows, as that of a kernel with float32 sums inside does.

    Cancellation between numbers as large as `peak` is noisy too, but that is ordinary round-off.
    """
    op = jacobians.vector_op
    # The quick bound is taken even where it cannot matter: an op that dies off its inputs must do so here.
    if NoiseSource.sampled(op).is_surely_within(op.format, short_steps=short_steps) or op.format.is_narrow:
        return op.format
    noise = jacobians.noise(short_steps=short_steps)
    is_cancellation = largest(noise.sigma) <= MANY * op.format.eps * peak
    return op.format if is_cancellation else coarsest(op.format, noise.apparent_format())


def find_arithmetic(jacobians: Jacobians, *, short_steps: bool, watch: bool = True) -> Arithmetic:
    """Returns the narrowest format in the op. Without `watch`, its operators are not searched for casts."""
    op = jacobians.vector_op
    u, spy = random_signed(op.y, 0), _CastSpy(op.format)
    tensors, cotangents = op.tensors_at(op.x), op.cotangents(u)
    # Compiled code may refuse to run under a dispatch mode.
    with op.ignoring_errors(), intercepting_operators(spy.handle) if watch else nullcontext():
        op.op.backward(op.call(tensors), [tensors[index] for index in op.op.checked], cotangents)
    has_cast = spy.narrowest != op.format
    if has_cast and (narrow := _format_by_cast(jacobians, u, spy.narrowest, short_steps=short_steps)):
        return Arithmetic(narrow, "cast", spy.where, spy.peak)
    if _uses_tf32(op, u):
        return Arithmetic(TF32, "tf32", peak=spy.peak)
    quantises = spy.quantises and not has_cast
    found = _format_by_noise(jacobians, spy.peak, short_steps=short_steps or quantises)
    return Arithmetic(
        found, "declared" if found == op.format else "noise", peak=spy.peak, quantises=quantises
    )
