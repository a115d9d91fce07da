"""Compares one call with the reference. Few runs clear it, and only a disagreement earns more."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import Compare, Compared
from gradcheck_cli.checks.reference.probes.pair import Pair
from gradcheck_cli.checks.reference.probes.reading import Reading
from gradcheck_cli.formats import coarsest, format_of
from gradcheck_cli.numerics.calls import nudged
from gradcheck_cli.numerics.error_bars import NOISIER, ROUGH_RUNS, ErrorBars
from gradcheck_cli.numerics.noise import backward_noise
from gradcheck_cli.numerics.rounding import as_numbers
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.tensors import as_real, is_inexact
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.tolerances import BEYOND_ROUNDING, GROSS_ERROR, steady_limit

_FIRST_RUNS, _RUNS = 2, 6
_DRAWS = 16
_FEWEST_DRAWS = 3  # before a suspect is dropped


class _Comparison:
    def __init__(self, pair: Pair, request: Compare, bars: ErrorBars) -> None:
        self.pair, self.request, self.bars = pair, request, bars
        self.limit = steady_limit(bars.format, request.max_error)
        self.own = pair.own_results(pair.tensors, pair.cotangents)
        if request.step_bits:
            self.bars.step_bits = request.step_bits
        else:
            self.bars.keep_steps_finer(self.native)

    @functools.cached_property
    def native(self) -> list[Tensor] | None:
        """The reference's results in the op's own dtype, if it runs there."""
        try:
            results = as_numbers(self.pair.plain.results(self.pair.tensors, self.pair.cotangents))
        except Exception as error:
            self.pair.worker.survivable(error)
            return None
        return results if [r.shape for r in results] == [exact.shape for exact in self.bars.truth] else None

    def after(self, runs: int) -> list[Reading]:
        pairs = zip(self.own, self.bars.after(runs), strict=True)
        return [Reading(own, bar, self.request.max_error, self.limit) for own, bar in pairs]

    def allow_for_jumps(self, readings: Sequence[Reading]) -> None:
        """Excuses entries at which the reference jumps, unless their total is wrong.

        Scaling a whole input keeps its ties, so the gradient along it is the same however they are broken.
        """
        bars, pair = [reading.bar for reading in readings], self.pair
        tied = self.bars.allow_for_ties(bars)
        inputs = as_numbers([pair.tensors[index] for index in pair.op.checked])
        along = {
            at: x.nan_to_num_(0.0, 0.0, 0.0) for at, x in enumerate(inputs, pair.count) if at < len(bars)
        }
        for at, x in along.items():
            readings[at].allow_for_equals(x, tied[at])
        totals = dict.fromkeys(along, 0.0)
        for run in range(ROUGH_RUNS):
            if not any(
                bool(r.outliers.any()) or (at in along and r.off_along(along[at], totals[at]))
                for at, r in enumerate(readings)
            ):
                break
            allowed = self.bars.widen(bars, run)
            totals = {at: max(totals[at], abs(float((allowed[at] * x).sum()))) for at, x in along.items()}
        for at, reading in enumerate(readings):
            reading.weigh_again()
            reading.wrong_total = at in along and reading.off_along(along[at], totals[at])

    def read(self) -> list[Reading]:
        readings = self.after(_FIRST_RUNS)
        if any(r.outside_smooth_bars or NOISIER * r.noisiness > 1 for r in readings):
            del readings
            readings = self.after(_RUNS)
        if self.request.hasty:
            return readings

        if any(bool(reading.not_finite.any()) for reading in readings):
            # That is a fault by itself, and no other is proven.
            for reading in readings:
                reading.errors.masked_fill_(~reading.not_finite, 0.0)
                reading.steady.zero_()
                reading.noisiness = 0.0
            return readings
        if any(reading.outside_smooth_bars or reading.noisiness > 1 for reading in readings):
            self.allow_for_jumps(readings)
        self.sift_biases([r for r in readings if not (bool(r.outliers.any()) or r.noisiness > 1)], readings)
        return readings

    def sift_biases(self, open_ones: Sequence[Reading], readings: Sequence[Reading]) -> None:
        """Rounds everything anew by moving the inputs. One rounding that many entries share then changes."""
        pair = self.pair
        for draw in range(1, _DRAWS):
            if not any(bool(reading.steady.any()) for reading in open_ones):
                return
            tensors = nudged(pair.tensors, GROSS_ERROR * draw / _DRAWS, self.request.point.seed + draw)
            cotangents = [u * (1 - draw / _DRAWS / 2) for u in pair.cotangents]
            own, truth = pair.own_results(tensors, cotangents), pair.plain.in_float64(tensors, cotangents)
            for reading, given, exact in zip(readings, as_numbers(own), truth, strict=True):
                if reading in open_ones and given.shape == exact.shape == reading.given.shape:
                    reading.bias.measure(given, exact)
                    if draw >= _FEWEST_DRAWS:
                        reading.steady = reading.bias.suspects(self.limit)
        for reading in open_ones:
            reading.steady = reading.bias.proven(self.limit)

    def result(self) -> Compared:
        readings = self.read()
        wanted = not self.request.step_bits or any(r.steady.any() or r.outside_smooth_bars for r in readings)
        native: Sequence[Tensor | None] = (self.native if wanted else None) or [None for _ in readings]
        rows = zip(readings, self.pair.labels, native, strict=True)
        summed = tuple(reading.summed_up(*label, theirs) for reading, label, theirs in rows)
        return Compared(self.bars.format, summed, step_bits=self.bars.step_bits)


def _misfit(own: Sequence[Tensor], theirs: Sequence[Tensor]) -> str | None:
    for at, (a, b) in enumerate(zip(own, theirs, strict=False)):
        if as_real(a).shape != b.shape:
            return f"Output {at} has the shape {list(a.shape)}, and the reference's has {list(b.shape)}."
    return None


def compare(worker: WorkerState, request: Compare) -> Compared:
    pair = Pair(worker, request.point)
    involved = [*filter(is_inexact, pair.outputs), *(pair.tensors[index] for index in pair.op.checked)]
    rounding = coarsest(request.arithmetic.format, *(format_of(str(tensor.dtype)) for tensor in involved))
    before = generator_states(worker.device)
    try:
        theirs = pair.line_up()
        if misfit := _misfit(pair.outputs, theirs):
            return Compared(rounding, misfit=misfit)
        seed, plain = request.point.seed, pair.plain
        bars = ErrorBars(plain, pair.tensors, pair.cotangents, rounding, request.max_error, seed)
    except Exception as error:
        return Compared(rounding, reference_failure=worker.survivable(error))
    draws = request.point.pinned or generator_states(worker.device) != before
    unmatched = len(pair.outputs) - len(theirs)
    del theirs
    compared = _Comparison(pair, request, bars).result()
    slight = [r for r in compared.readings if r.place and r.disagreement and r.blur < BEYOND_ROUNDING]
    if slight and not (rounding.is_narrow or request.hasty):
        # Native code may compute its backward alone in a narrower format, such as TF32.
        narrower = backward_noise(VectorOp(pair.op), short_steps=True).apparent_format()
        if narrower.eps > rounding.eps:
            bars = ErrorBars(plain, pair.tensors, pair.cotangents, narrower, request.max_error, seed)
            compared = _Comparison(pair, replace(request, step_bits=None), bars).result()
    return replace(compared, unmatched=unmatched, reference_draws=draws)
