"""Reasons for which a disagreement with the reference proves nothing against the kernel."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import Doubt
from gradcheck_cli.checks.reference.probes.bias import errors_of, excess_noise
from gradcheck_cli.checks.reference.probes.reading import Disagreement, ResultErrors
from gradcheck_cli.checks.reference.probes.reruns import own_noise
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.checks.reference.probes.weighing import Weighing
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import NOISIER, ErrorBars
from gradcheck_cli.numerics.indexed_sums import SIXTEEN_BITS, with_float32_sums
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.tensors import gap, largest
from gradcheck_cli.rounding.formats import FLOAT32, TF32
from gradcheck_cli.rounding.tolerances import DEVIATIONS, LIMIT_MARGIN, NEGLIGIBLE, NOISE_MARGIN


def _is_like(reading: ResultErrors, found: Disagreement, native: Tensor) -> bool:
    """Whether the wrong entries are far closer to the plain version's in the op's dtype than to the truth."""
    if found.kind == "non-finite":
        return not native[found.wrong].isfinite().any()
    apart, off = (float(each[found.wrong].sum()) for each in (gap(reading.given, native), reading.errors))
    return found.kind != "noisy" and apart < NEGLIGIBLE * off


def _excess(reading: ResultErrors, found: Disagreement, values: Tensor) -> float:
    """Returns how many times the limit these values are off, in the way in which the kernel's are."""
    bar, errors = reading.bar, errors_of(values, reading.bar, reading.largest).nan_to_num_(0.0, 0.0)
    if found.kind == "steady":
        return abs(reading.factor_on(found.wrong, values) - 1) / reading.limit
    if found.kind == "noisy":
        return excess_noise(errors, bar, reading.max_error)
    return largest(errors / bar.bound) if found.kind == "entries" else 0.0


def _may_be_own_rounding(reading: ResultErrors, found: Disagreement, *, is_gradient: bool) -> bool:
    """Whether a rerun might have shown the error to be TF32's, or that of terms which cancel."""
    if found.factor is not None or found.kind == "non-finite":
        return False
    is_fine = reading.smooth_error < LIMIT_MARGIN * TF32.allowance
    if is_fine and reading.given.is_cuda and reading.format == FLOAT32:
        return True
    too_far = reading.outliers & (reading.errors > DEVIATIONS * reading.most_own_noise)
    return is_gradient and found.kind != "steady" and not too_far.any()


class Doubts:
    def __init__(self, sides: Sides, bars: ErrorBars) -> None:
        self.sides, self.bars = sides, bars

    def about(self, at: int, reading: ResultErrors, found: Disagreement) -> Doubt | None:
        """Returns why the result at this position may be right after all, or None if it is proven wrong."""
        native, is_gradient = self.sides.native[at], self.sides.is_gradient(at)
        if self._is_torchs_sum(at, reading):
            return "torch-sum"
        if native is not None and _is_like(reading, found, native):
            return "like-native"
        if native is not None and self._fails_control(at, reading, found, native):
            return "control"
        if not self.sides.rerun and _may_be_own_rounding(reading, found, is_gradient=is_gradient):
            return "no-rerun"
        may_cancel = found.kind != "non-finite" and not (found.kind == "steady" and found.wrong.all())
        return "constant" if may_cancel and at in self._right_if_constants_are_data else None

    @functools.cached_property
    def _with_float32_sums(self) -> list[Tensor] | None:
        """The kernel's results once torch's own indexing in it sums in float32, if it has such a sum."""
        if (rerun := self.sides.rerun) is None:
            return None
        run = functools.partial(rerun, self.sides.tensors, self.sides.cotangents)
        results, has_sums = attempt(lambda: with_float32_sums(run, custom_too=False)) or (None, False)
        return results if has_sums else None

    def _is_torchs_sum(self, at: int, reading: ResultErrors) -> bool:
        if not reading.format.is_narrow or reading.wrong_total or not (results := self._with_float32_sums):
            return False
        return not ResultErrors(results[at], reading.bar, reading.format, reading.max_error).disagrees

    def _fails_control(self, at: int, reading: ResultErrors, found: Disagreement, native: Tensor) -> bool:
        """Whether the plain version in the op's dtype leaves the bars about as far, so that they are wrong.

        That excuses no error which outlasts new rounding, and is unlike the plain version's.
        """
        kernels, controls = (_excess(reading, found, values) for values in (reading.given, native))
        if not controls > max(1.0, kernels / NOISE_MARGIN):
            return False
        if not (noise := own_noise(self.sides, reading.format, [at])):
            return True
        wrong = reading.outliers if reading.noisiness <= 1 else torch.ones_like(reading.outliers)
        own, theirs = (
            (v - reading.bar.truth)[wrong].nan_to_num_(0.0, 0.0, 0.0) for v in (reading.given, native)
        )
        stays = NOISIER * (own - noise[at].mean[wrong]).norm() < own.norm()
        return not (stays and NOISIER * (own * theirs).sum() < own.square().sum())

    @functools.cached_property
    def _right_if_constants_are_data(self) -> set[int]:
        """The results whose error 16-bit steps explain, and which rounding the 16-bit constants moves as far.

        Where a constant is data, such steps lose no more than its own rounding has. Where it is exact, as a
        coordinate is, the same loss is a fault, and no measurement tells the two apart. An angle is always
        taken for exact.
        """
        sides, bars, plain = self.sides, self.bars, self.sides.plain
        narrow = [at for at, tensor in enumerate(sides.tensors) if tensor.dtype in SIXTEEN_BITS]
        constants = [at for at in narrow if not sides.tensors[at].requires_grad]
        if not constants or bars.step_bits == bars.bits or plain.makes_angles_from_constants(sides.tensors):
            return set()

        def agreeing(version: PlainFunction, step_bits: int) -> set[int]:
            # A rerun leaves the constants as they are, so a rounding that a row shares would seem to last.
            other = replace(sides, plain=version, rerun=None)
            readings = Weighing(other, other.error_bars(bars.format, step_bits)).confirmed()
            return {at for at, reading in readings.items() if not reading.disagrees}

        by_steps = agreeing(replace(plain, spares_exact=True), bars.bits)
        return by_steps and by_steps & agreeing(replace(plain, frozen=constants), bars.step_bits)
