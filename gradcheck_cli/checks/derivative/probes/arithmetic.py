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
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.rerounding import backward_rounding
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.tensors import dense_among, gap, is_inexact, largest, random_signed
from gradcheck_cli.rounding.formats import FLOAT32, TF32, Format, format_of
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
    """Returns the most relative noise in any output or gradient."""
    op, noise = jacobians.vector_op, jacobians.noise(short_steps=short_steps)
    source, sizes = NoiseSource.backward(op), [block.size for block in op.inputs]
    sigma = torch.zeros_like(op.x)
    sigma[source.followed] = source.measure(short_steps=short_steps).sigma
    gradients = op.gradient(u).split(sizes)
    rerounded = backward_rounding(gradients, lambda factor: op.gradient(factor * u).split(sizes))
    levels = [
        max(largest(along_lines), again.size / NOISE_MARGIN) / size
        for gradient, along_lines, again in zip(gradients, sigma.split(sizes), rerounded, strict=True)
        if (size := largest(gradient))
    ]
    return max([largest(noise.sigma / noise.magnitude), *levels])


def find_arithmetic(jacobians: Jacobians, *, short_steps: bool, watch: bool = True) -> Arithmetic:
    """Returns the narrowest arithmetic in the op. Without `watch`, only its noise can show that."""
    op = jacobians.vector_op
    u, spy = random_signed(op.y, 0), _CastSpy(op.format)
    tensors, cotangents = op.tensors_at(op.x), op.cotangents(u)
    try:
        with intercepting_operators(spy.handle) if watch else nullcontext():
            op.op.backward(op.call(tensors), [tensors[index] for index in op.op.checked], cotangents)
    except Exception as error:
        op.op.carry_on_after(error)  # compiled code may refuse to run under a dispatch mode
    has_cast = spy.narrowest != op.format
    declared = Arithmetic(op.format, peak=spy.peak, quantises=spy.quantises and not has_cast)
    if has_cast:
        # A cast widens what is allowed, so it counts only as far as its rounding reaches a result.
        level = _relative_noise(jacobians, u, short_steps=short_steps)
        for narrow, least in ((spy.narrowest, spy.narrowest.eps / MANY), (FLOAT32, MANY**2 * op.format.eps)):
            is_out_of_sight = short_steps and narrow.is_narrow  # short lines never cross one of its roundings
            if (level > least or is_out_of_sight) and narrow.eps > op.format.eps:
                return replace(declared, format=narrow, how="cast", where=spy.where)
    if _uses_tf32(op, u):
        return replace(declared, format=TF32, how="tf32", quantises=False)
    short_steps = short_steps or declared.quantises
    # The quick bound is taken even where it cannot matter: an op that dies off its inputs must do so here.
    if NoiseSource.sampled(op).is_surely_within(op.format, short_steps=short_steps) or op.format.is_narrow:
        return declared
    noise = jacobians.noise(short_steps=short_steps)
    apparent = noise.apparent_format()
    # Cancellation between large numbers is as noisy as a narrow type, but it is ordinary round-off.
    is_cancellation = largest(noise.sigma) <= MANY * op.format.eps * spy.peak
    is_narrower = apparent.eps > op.format.eps and not is_cancellation
    return replace(declared, format=apparent, how="noise") if is_narrower else declared
