"""Holds a kernel's results to one format's error bars. Two runs can clear them; a disagreement gets more."""

from __future__ import annotations

from collections.abc import Collection

from gradcheck_cli.checks.reference.probes.bias import Bias
from gradcheck_cli.checks.reference.probes.reading import ResultErrors
from gradcheck_cli.checks.reference.probes.reruns import errors_of_short_sums, on_shrunk_inputs, own_noise
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.numerics.error_bars import NOISIER, ROUGH_RUNS, ErrorBars
from gradcheck_cli.numerics.rounding import as_numbers
from gradcheck_cli.rounding.tolerances import DEVIATIONS, GROSS_ERROR

_FIRST_RUNS, _RUNS = 2, 6
_DRAWS = 16
_FEWEST_DRAWS = 3  # before a suspect is dropped

Readings = dict[int, ResultErrors]  # by the result's position


class Weighing:
    def __init__(self, sides: Sides, bars: ErrorBars, only: Collection[int] | None = None) -> None:
        """`only` are the positions of the results to weigh, if not of all that are known."""
        self.sides, self.bars = sides, bars
        known = ((at, own) for at, own in enumerate(sides.results) if own is not None)
        self.results = {at: own for at, own in known if only is None or at in only}

    def _read_after(self, runs: int) -> Readings:
        self.all_bars, rounding, max_error = self.bars.after(runs), self.bars.format, self.bars.max_error
        return {
            at: ResultErrors(own, self.all_bars[at], rounding, max_error) for at, own in self.results.items()
        }

    def first_look(self) -> Readings:
        """Returns the readings against bars for smooth noise alone."""
        readings = self._read_after(_FIRST_RUNS)
        if not any(r.off_smooth.any() or NOISIER * r.noisiness > 1 for r in readings.values()):
            return readings
        readings.clear()  # frees their memory first
        return self._read_after(_RUNS)

    def confirmed(self) -> Readings:
        """Returns readings in which a disagreement has outlasted every innocent explanation."""
        readings = self.first_look()
        if any(bool(r.not_finite.any()) for at, r in readings.items() if not self.sides.is_gradient(at)):
            # That is a fault by itself, and no other is proven.
            for reading in readings.values():
                reading.errors.masked_fill_(~reading.not_finite, 0.0)
                reading.steady.zero_()
                reading.noisiness = 0.0
            return readings
        finite = {at: reading for at, reading in readings.items() if not reading.not_finite.any()}
        if any(reading.is_scattered for reading in finite.values()):
            self._allow_for_jumps(finite)
            self._allow_for_own_noise(finite)
        self._sift_biases({at: r for at, r in finite.items() if r.steady.any() and not r.is_scattered})
        return readings

    def _allow_for_jumps(self, readings: Readings) -> None:
        """Excuses entries at which the reference jumps, unless their total is wrong.

        Scaling a whole input keeps its ties, so the gradient along it is the same however they are broken.
        """
        tied = self.bars.allow_for_ties(self.all_bars)
        inputs = as_numbers([tensor for tensor in self.sides.tensors if tensor.requires_grad])
        gradients = zip(filter(self.sides.is_gradient, range(len(tied))), inputs, strict=False)
        along = {at: x.nan_to_num_(0.0, 0.0, 0.0) for at, x in gradients if at in readings}
        for at, x in along.items():
            readings[at].allow_for_equals(x, tied[at])
        totals = dict.fromkeys(along, 0.0)
        for run in range(ROUGH_RUNS):
            is_off = any(readings[at].off_along(x, totals[at]) for at, x in along.items())
            if not (is_off or any(reading.outliers.any() for reading in readings.values())):
                break
            allowed = self.bars.widen(self.all_bars, run)
            totals = {at: max(totals[at], abs(float((allowed[at] * x).sum()))) for at, x in along.items()}
        for at, reading in readings.items():
            reading.weigh_again()
            reading.wrong_total = at in along and reading.off_along(along[at], totals[at])

    def _allow_for_own_noise(self, readings: Readings) -> None:
        """Excuses the rounding of intermediates that the reference does not have, as a chunked scan's.

        A sum that is kept in too few bits is as noisy, but its error falls with the number of its terms.
        """
        off = [
            at
            for at, r in readings.items()
            if self.sides.is_gradient(at) and (r.is_scattered or r.wrong_total)
        ]
        if off and (with_short_sums := errors_of_short_sums(self.sides)):
            cancelling = [at for at in off if NOISIER * with_short_sums[at] >= readings[at].relative_error]
            for at, noise in own_noise(self.sides, self.bars.format, cancelling).items():
                readings[at].allow_for_own_noise(noise)

    def _sift_biases(self, readings: Readings) -> None:
        """Drops each bias that changes when the inputs move, as one rounding shared by many entries does."""
        for draw in range(1, _DRAWS):
            if not any(bool(reading.steady.any()) for reading in readings.values()):
                return
            if not (pairs := on_shrunk_inputs(self.sides, GROSS_ERROR * draw / _DRAWS, draw)):
                self._sift_by_rounded_runs(readings)
                return
            for at, reading in readings.items():
                reading.bias.measure(*pairs[at])
                if draw >= _FEWEST_DRAWS:
                    reading.steady = reading.bias.suspects(reading.limit)
        for reading in readings.values():
            reading.steady = reading.bias.proven(reading.limit)

    def _sift_by_rounded_runs(self, readings: Readings) -> None:
        """Without the kernel, the reference's rounded runs show what error a slice's entries may share."""
        sound = {at: Bias(reading.bar) for at, reading in readings.items()}
        for _ in range(_RUNS):
            results = self.bars.rounded_run()
            for at, bias in sound.items():
                bias.measure(results[at], readings[at].bar.truth)
        for at, reading in readings.items():
            by_rounding = NOISIER * DEVIATIONS * sound[at].scatter()
            reading.steady = reading.bias.suspects(by_rounding.clamp_(min=reading.limit))
