"""Compares a kernel's results with a plain version's. It needs only tensors and functions, and no worker."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import Compared, Output, ResultReading
from gradcheck_cli.checks.reference.probes.reading import MOST_OWN_NOISE, ResultErrors
from gradcheck_cli.checks.reference.probes.reruns import OwnNoise, Reruns
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.checks.reference.probes.weighing import Readings, Weighing
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import NOISIER, ErrorBars
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT32, TF32, Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, DEVIATIONS, LIMIT_MARGIN, NEGLIGIBLE

_LARGEST_BOOST = 2**8  # of a small output's cotangent; float16 has room for it
_LEAST_SHARE = 2.0**-40  # of a gradient; a smaller part is float64's own rounding


def _total(values: Tensor) -> float:
    return float(values.abs().nan_to_num_(0.0, 0.0).sum())


@dataclass(frozen=True)
class ReferenceComparison:
    rounding: Format
    max_error: float
    seed: int = 0
    forward_is_known: bool = False  # to use no 16- or 32-bit format that is narrower than `rounding`
    step_bits: int | None = None  # from an earlier seed
    skip_confirmation: bool = False  # the op is convicted already, so a disagreement needs no proof

    def error_bars(self, sides: Sides) -> ErrorBars:
        """Raises what the plain version raises in float64."""
        return ErrorBars(
            sides.plain.in_float64, sides.tensors, sides.cotangents, self.rounding, self.max_error, self.seed
        )

    def of(self, sides: Sides, bars: ErrorBars) -> Compared:
        """Compares every result, and then the part of each gradient that larger outputs drown."""
        readings, not_pulled_alone = self._read(sides, bars), []
        agrees, alone = not any(r.disagreement for r in readings), replace(self, step_bits=bars.step_bits)
        for output, cotangents, drowned in _small_outputs(sides, bars) if agrees else ():
            if sides.rerun and (results := attempt(partial(sides.rerun, sides.tensors, cotangents))):
                kept = [result if at in drowned else None for at, result in enumerate(results)]
                part = replace(sides, cotangents=cotangents, results=kept, plain_results=None)
                readings += [
                    replace(r, through=output, undefined=0) for r in alone._read(part, alone.error_bars(part))
                ]
            else:
                not_pulled_alone.append(output.name)
        return Compared(
            self.rounding, tuple(readings), not_pulled_alone=tuple(not_pulled_alone), step_bits=bars.step_bits
        )

    def _weighing(self, sides: Sides, bars: ErrorBars, positions: list[int]) -> Weighing:
        if self.step_bits:
            bars.step_bits = self.step_bits
        else:
            bars.keep_steps_finer(sides.native)
        return Weighing(sides, bars, positions, self.seed)

    def _read(self, sides: Sides, bars: ErrorBars) -> list[ResultReading]:
        """Returns a reading of each result, in which a disagreement is marked if it proves nothing."""
        weighing = self._weighing(sides, bars, list(range(len(sides.results))))
        readings = weighing.first_look() if self.skip_confirmation else weighing.confirmed()
        if not self.skip_confirmation:
            self._try_narrower_formats(sides, readings)
        wanted = not self.step_bits or any(r.disagrees or r.outside_smooth_bars for r in readings.values())
        summed = {
            at: reading.summed_up(*sides.labels[at], sides.native[at] if wanted else None)
            for at, reading in readings.items()
        }
        if not sides.rerun:
            return [_doubted(each, readings[at]) for at, each in summed.items()]
        for at, each in summed.items():
            found, native = each.disagreement, sides.native[at] if wanted else None
            if found and self._is_torchs_sum(sides, at, readings[at]):
                summed[at] = replace(each, disagreement=replace(found, doubt="torch-sum"))
            elif found and found.doubt == "control" and native is not None:
                noise = Reruns(sides, self.seed).own_noise(each.format, [at])
                if noise and readings[at].has_error_of_its_own(noise[at], native):
                    summed[at] = replace(each, disagreement=replace(found, doubt=None))
        return list(summed.values())

    def _is_torchs_sum(self, sides: Sides, at: int, reading: ResultErrors) -> bool:
        """Whether the disagreement vanishes once torch's own indexing in the op sums in float32."""
        results = reading.format.is_narrow and not reading.wrong_total and sides.without_torchs_narrow_sums
        return bool(
            results and not ResultErrors(results[at], reading.bar, reading.format, self.max_error).disagrees
        )

    def _try_narrower_formats(self, sides: Sides, readings: Readings) -> None:
        """Gives a result a narrower format's bars, if the kernel is measured to round it that coarsely."""

        def suspects() -> list[int]:
            return [
                at for at, r in readings.items() if r.is_scattered and not (r.is_whole or r.not_finite.any())
            ]

        if not (sides.rerun and suspects()):
            return
        reruns = Reruns(sides, self.seed)
        hidden = [] if self.rounding.is_narrow else [FLOAT32, TF32, BFLOAT16]
        for narrow in [*hidden, *reruns.eight_bit_formats()]:
            positions = [
                at
                for at in suspects()
                if narrow.eps > readings[at].format.eps
                and (
                    narrow.is_eight_bit
                    or (
                        readings[at].relative_error(readings[at].errors) < BEYOND_ROUNDING
                        and (sides.labels[at][1] or not self.forward_is_known)
                    )
                )
            ]
            noise = reruns.own_noise(narrow, positions) if positions else {}
            if not (noisy := [at for at in noise if _is_mostly_noise(readings[at], noise[at])]):
                continue
            # Tensors are scaled into an 8-bit format's range.
            scaled = replace(narrow, smallest=self.rounding.smallest) if narrow.is_eight_bit else narrow
            coarser = replace(self, rounding=scaled, step_bits=None)
            for at, reading in coarser._weighing(sides, coarser.error_bars(sides), noisy).confirmed().items():
                if MOST_OWN_NOISE * _total(noise[at].sigma) > _total(reading.bar.sigma):
                    readings[at] = reading


def _small_outputs(sides: Sides, bars: ErrorBars) -> Iterator[tuple[Output, list[Tensor], list[int]]]:
    """Yields each output whose part of a gradient the others drown, its cotangents, and those gradients."""
    if not sides.rerun or len(sides.cotangents) < 2:
        return
    gradients = [at for at, (_, place) in enumerate(sides.labels) if place and sides.results[at] is not None]
    for position, (output, own) in enumerate(zip(sides.plain.pulled, sides.cotangents, strict=True)):
        alone = [u if at == position else torch.zeros_like(u) for at, u in enumerate(sides.cotangents)]
        parts = sides.plain.in_float64(sides.tensors, alone)
        shares = {at: _total(parts[at]) / (_total(bars.truth[at]) or math.inf) for at in gradients}
        if drowned := [at for at, share in shares.items() if _LEAST_SHARE < share < 1 / NOISIER]:
            # As a loss scale does, this keeps the small part clear of underflow.
            boost = min(_LARGEST_BOOST, 2 ** int(-math.log2(max(shares.values())))) if own.itemsize > 1 else 1
            alone[position] = own if boost == 1 else boost * own
            yield Output(sides.labels[output][0], position, boost), alone, drowned


def _is_mostly_noise(reading: ResultErrors, noise: OwnNoise) -> bool:
    """Whether the kernel is noisier than its present bars say, and that is a fair part of its error."""
    return _total(noise.sigma) > max(_total(reading.bar.sigma), NEGLIGIBLE * _total(reading.errors))


def _doubted(summed: ResultReading, reading: ResultErrors) -> ResultReading:
    """Marks a disagreement that only a rerun of the kernel could tell from its own rounding."""
    found = summed.disagreement
    if not found or found.doubt or found.factor is not None or found.kind == "non-finite":
        return summed
    may_be_tf32 = (
        reading.given.is_cuda
        and reading.format == FLOAT32
        and summed.relative_error < LIMIT_MARGIN * TF32.allowance
    )
    may_cancel = (
        summed.place
        and found.kind != "steady"
        and not (reading.outliers & (reading.errors > DEVIATIONS * reading.most_own_noise)).any()
    )
    return (
        replace(summed, disagreement=replace(found, doubt="no-rerun"))
        if may_be_tf32 or may_cancel
        else summed
    )
