"""Compares a kernel's results with a plain version's. It needs only tensors and functions, and no worker."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from gradcheck_cli.checks.reference.data import Compared, ResultReading
from gradcheck_cli.checks.reference.judge import doubted
from gradcheck_cli.checks.reference.probes.bias import total_size
from gradcheck_cli.checks.reference.probes.doubts import Doubts
from gradcheck_cli.checks.reference.probes.reading import MOST_OWN_NOISE, ResultErrors
from gradcheck_cli.checks.reference.probes.reruns import OwnNoise, eight_bit_formats, own_noise
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.checks.reference.probes.weighing import Readings, Weighing
from gradcheck_cli.checks.reference.probes.wording import finding_on
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import NOISIER, ErrorBars
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT32, TF32, Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NEGLIGIBLE

_LARGEST_BOOST = 2**8  # of a small output's cotangent; float16 has room for it
_LEAST_SHARE = 2.0**-40  # of a gradient; a smaller part is float64's own rounding
_ALONE = "This is with a loss of that output alone. Beside the others, its part of the gradient is small."


@dataclass(frozen=True)
class ReferenceComparison:
    point: Point
    forward_is_known: bool = False  # to use no 16- or 32-bit format that is narrower than the bars'
    skip_confirmation: bool = False  # the op is convicted already, so a disagreement needs no proof
    is_repeat: bool = False  # an earlier one has agreed, so only a disagreement needs the control

    def of(self, sides: Sides, bars: ErrorBars) -> Compared:
        """Compares every result, and then the part of each gradient that larger outputs drown."""
        readings, not_pulled_alone = self._read(sides, bars), []
        agrees, repeat = not any(each.disagreement for each in readings), replace(self, is_repeat=True)
        for position, boost, part in _small_parts(sides, bars) if agrees else ():
            if part is None:
                not_pulled_alone.append(sides.labels[sides.plain.pulled[position]][0])
                continue
            for reading in repeat._read(part, part.error_bars(bars.format, bars.step_bits)):
                if found := reading.disagreement:
                    known = found.conditions | {"through": [position, boost]}
                    found = replace(found, evidence=[*found.evidence, _ALONE], conditions=known)
                readings.append(replace(reading, disagreement=found, is_part=True, undefined=0))
        return Compared(bars.format, readings, not_pulled_alone=not_pulled_alone, step_bits=bars.step_bits)

    def _read(self, sides: Sides, bars: ErrorBars) -> list[ResultReading]:
        """Returns a reading of each result, with a finding if it disagrees."""
        if self.skip_confirmation:
            readings = Weighing(sides, bars).first_look()
        else:
            readings = Weighing(sides, bars).confirmed()
            self._try_narrower_formats(sides, bars.format, readings)
        with_control = not self.is_repeat or any(r.disagrees or r.off_smooth.any() for r in readings.values())
        doubts, summed = Doubts(sides, bars), []
        for at, reading in readings.items():
            (name, place), found = sides.labels[at], None
            if disagreement := reading.disagreement():
                found = finding_on(reading, disagreement, name, place, self.point)
                if doubt := doubts.about(at, reading, disagreement):
                    found = doubted(self.point, name, doubt, found.evidence)
            summed.append(reading.summed_up(name, place, found, sides.native[at] if with_control else None))
        return summed

    def _try_narrower_formats(self, sides: Sides, rounding: Format, readings: Readings) -> None:
        """Gives a result a narrower format's bars, if the kernel is measured to round it that coarsely."""

        def is_suspect(reading: ResultErrors) -> bool:
            return reading.is_scattered and not (reading.is_whole or reading.not_finite.any())

        def may_be_in(narrow: Format, at: int, reading: ResultErrors) -> bool:
            may_hide = sides.is_gradient(at) or not self.forward_is_known
            fits = narrow.is_eight_bit or (may_hide and reading.relative_error < BEYOND_ROUNDING)
            return fits and narrow.eps > reading.format.eps and is_suspect(reading)

        if not (sides.rerun and any(map(is_suspect, readings.values()))):
            return
        for narrow in [*([] if rounding.is_narrow else [FLOAT32, TF32, BFLOAT16]), *eight_bit_formats(sides)]:
            noise = own_noise(sides, narrow, [at for at, r in readings.items() if may_be_in(narrow, at, r)])
            if noisy := [at for at in noise if _is_mostly_noise(readings[at], noise[at])]:
                # Tensors are scaled into an 8-bit format's range.
                scaled = replace(narrow, smallest=rounding.smallest) if narrow.is_eight_bit else narrow
                for at, reading in Weighing(sides, sides.error_bars(scaled), noisy).confirmed().items():
                    if MOST_OWN_NOISE * total_size(noise[at].sigma) > total_size(reading.bar.sigma):
                        readings[at] = reading


def _is_mostly_noise(reading: ResultErrors, noise: OwnNoise) -> bool:
    """Whether the kernel is noisier than its present bars say, and that is a fair part of its error."""
    measured, assumed, error = map(total_size, (noise.sigma, reading.bar.sigma, reading.errors))
    return measured > max(assumed, NEGLIGIBLE * error)


def _small_parts(sides: Sides, bars: ErrorBars) -> Iterator[tuple[int, float, Sides | None]]:
    """Yields each output whose part of some gradients the others drown, and those for a loss of it alone.

    That is its position among the cotangents, the factor on its own, and the sides, or None if the op raises.
    """
    if not sides.rerun or len(sides.cotangents) < 2:
        return
    gradients = [
        at for at, result in enumerate(sides.results) if result is not None and sides.is_gradient(at)
    ]
    for position, (output, own) in enumerate(zip(sides.plain.pulled, sides.cotangents, strict=True)):
        alone = [u if at == position else torch.zeros_like(u) for at, u in enumerate(sides.cotangents)]
        parts = sides.plain.in_float64(sides.tensors, alone)
        shares = {at: total_size(parts[at]) / (total_size(bars.truth[at]) or math.inf) for at in gradients}
        if not (drowned := [at for at, share in shares.items() if _LEAST_SHARE < share < 1 / NOISIER]):
            continue
        # As a loss scale does, this keeps the small part clear of underflow.
        boost = min(_LARGEST_BOOST, 2 ** int(-math.log2(max(shares.values())))) if own.itemsize > 1 else 1
        alone[position] = own if boost == 1 else boost * own
        results = attempt(partial(sides.rerun, sides.tensors, alone)) or []
        kept = [result if at in drowned else None for at, result in enumerate(results)]
        labels = [(f"{name} through {sides.labels[output][0]}", place) for name, place in sides.labels]
        yield position, boost, replace(sides, cotangents=alone, results=kept, labels=labels) if kept else None
