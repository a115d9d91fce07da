"""Finds the narrowest arithmetic in an op: a cast that the dispatcher sees, TF32, or its noise."""

from __future__ import annotations

import re
import traceback
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.numerics.noise import Noise, backward_noise, forward_noise
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import gap, is_inexact, largest, signed
from gradcheck_cli.rounding.formats import FLOAT32, TF32, Format, format_of
from gradcheck_cli.rounding.tolerances import FEW, MANY, REROUNDING
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals import intercepting_operators, is_overload, pytree, run_operator
from gradcheck_cli.torch_internals.precision import full_float32

_SENTINEL = 1e30  # larger numbers are masks, not arithmetic
_QUANTISERS = re.compile(r"round|floor|ceil|trunc|frac|remainder|fmod|bucketize|_?fake_quantize")


def _inexact_in(values: Any) -> list[Tensor]:
    return [
        v
        for v in pytree().tree_leaves(values)
        if isinstance(v, Tensor) and is_inexact(v) and v.layout == torch.strided
    ]


class _CastSpy:
    def __init__(self, declared: Format) -> None:
        self.narrowest = declared
        self.where: str | None = None
        self.peak = 1.0
        self.quantises = False

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = run_operator(func, args, kwargs)
        if not is_overload(func):
            return result
        name = func.overloadpacket.__name__
        if func.is_view or "empty" in name or name.endswith("_like") or name.startswith("new_"):
            return result
        self.quantises |= bool(_QUANTISERS.match(name)) and bool(_inexact_in(args))
        for output in _inexact_in(result):
            size = largest(output)
            self.peak = max(self.peak, size) if size < _SENTINEL else self.peak
            made = format_of(str(output.dtype))
            if made.eps > self.narrowest.eps and any(
                self._loses(source, output) for source in _inexact_in(args)
            ):
                frames = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
                self.narrowest, self.where = made, user_frame(reversed(frames))
        return result

    @staticmethod
    def _loses(source: Tensor, output: Tensor) -> bool:
        narrow = output.dtype.to_real() if output.is_complex() else output.dtype
        real = source.real if source.is_complex() else source
        return bool((real.to(narrow).to(real.dtype) != real).any())


def _uses_tf32(vector_op: VectorOp, u: Tensor) -> bool:
    if vector_op.device.type != "cuda" or vector_op.format != FLOAT32:
        return False
    usual = vector_op.values_and_gradient(vector_op.x, u)
    try:
        with full_float32():
            exact = vector_op.values_and_gradient(vector_op.x, u)
    except RuntimeError as error:
        vector_op.op.carry_on_after(error)  # the op may have no kernel without TF32
        return False
    return any(
        largest(gap(a, b)) > MANY * FLOAT32.eps * largest(b) for a, b in zip(usual, exact, strict=True)
    )


def _noise_level(vector_op: VectorOp, noise: Noise, u: Tensor, *, short_steps: bool) -> float:
    """Returns the most relative noise in any output or gradient."""
    levels = [largest(noise.sigma / noise.magnitude)]
    gradient, sigma = (
        vector_op.gradient(vector_op.x, u),
        backward_noise(vector_op, short_steps=short_steps).sigma,
    )
    rescaled = gap(gradient, vector_op.gradient(vector_op.x, REROUNDING * u) / REROUNDING)
    for block in vector_op.inputs:
        if size := largest(gradient[block.span]):
            levels.append(max(largest(sigma[block.span]), largest(rescaled[block.span]) / FEW) / size)
    return max(levels)


def find_arithmetic(
    vector_op: VectorOp, *, short_steps: bool, watch: bool = True
) -> tuple[Arithmetic, Noise]:
    """Returns the narrowest arithmetic, and the forward's noise."""
    u = signed(vector_op.y, 0)
    tensors, cotangents = vector_op.tensors_at(vector_op.x), vector_op.cotangents(u)
    spy = _CastSpy(vector_op.format)
    try:
        with intercepting_operators(spy.handle) if watch else nullcontext():
            outputs = vector_op.call(tensors)
            vector_op.op.backward(outputs, [tensors[index] for index in vector_op.op.checked], cotangents)
    except Exception as error:
        vector_op.op.carry_on_after(error)  # compiled code may refuse to run under a dispatch mode
    cast = spy.narrowest != vector_op.format
    declared = Arithmetic(vector_op.format, peak=spy.peak, quantises=spy.quantises and not cast)
    noise = forward_noise(vector_op, short_steps=short_steps or declared.quantises)
    if cast:
        # A cast widens what is allowed, so it counts only as far as its rounding reaches a result.
        level = _noise_level(vector_op, noise, u, short_steps=short_steps)
        for narrow, least in (
            (spy.narrowest, spy.narrowest.eps / MANY),
            (FLOAT32, MANY**2 * vector_op.format.eps),
        ):
            is_out_of_sight = short_steps and narrow.is_narrow  # short lines climb none of its stairs
            if (level > least or is_out_of_sight) and narrow.eps > vector_op.format.eps:
                return replace(declared, format=narrow, how="cast", where=spy.where), noise
    if _uses_tf32(vector_op, u):
        return replace(declared, format=TF32, how="tf32", quantises=False), forward_noise(
            vector_op, short_steps=short_steps
        )
    apparent = noise.apparent_format()
    # Cancellation between large numbers is as noisy as a narrow type, but it is ordinary round-off.
    cancellation = largest(noise.sigma) <= MANY * vector_op.format.eps * spy.peak
    if apparent.eps > vector_op.format.eps and not vector_op.format.is_narrow and not cancellation:
        return replace(declared, format=apparent, how="noise"), noise
    return declared, noise
