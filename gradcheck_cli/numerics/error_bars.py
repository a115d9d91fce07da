"""An error bar for each entry of a function's results, from runs that round every step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.rounding import Grid, bits_of, exact_bits
from gradcheck_cli.ops.tensors import largest, random_signed, typical
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, Format
from gradcheck_cli.rounding.tolerances import DEVIATIONS, NOISE_MARGIN, allowed_error

# A sound kernel is at most this many times as noisy as a plain version that rounds every step.
NOISIER = 2.0
ROUGH_RUNS = 16
_ROUGH_BITS = 2  # fewer than the format has, so that these runs cross every kink that a kernel may
# The largest of that many runs is about twice their sigma, so this gives the same bound for smooth noise.
_ROUGH_MARGIN = NOISIER * DEVIATIONS / (2 * 2**_ROUGH_BITS)
_SIGMA_PER_STEP = 1 / 4  # of one rounding to a grid with that step
_FEWEST_BITS = 3
_TIE_RUNS = 4
_TIE_BITS = 30  # only what is equal is parted by this
_ENOUGH_FOR_A_MEDIAN = 32
_SAMPLE = 2**16
_MOST_REFINEMENTS = 3


def sample_of(values: Tensor) -> Tensor:
    """Returns enough of the entries for a median. The stride is prime, and so follows no axis."""
    flat = values.flatten()
    if len(flat) <= _SAMPLE:
        return flat
    return flat[torch.arange(_SAMPLE, device=flat.device) * 1_000_003 % len(flat)]


def around(sizes: Tensor) -> Tensor:
    """Returns the local size at each entry: the smallest mean along any axis through it.

    So a large entry in another row, column or sample counts for nothing.
    """
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1]
    if len(axes) < 2:
        return torch.full_like(sizes, typical(sample_of(sizes)))
    return functools.reduce(torch.minimum, (sizes.mean(axis, keepdim=True) for axis in axes))


@dataclass
class Bar:
    """What rounding explains in one result."""

    truth: Tensor
    size: Tensor  # of each entry, or of those around it if they are larger
    sigma: Tensor  # of a plain version that rounds every step; 0 where that is exact
    bound: Tensor  # the largest error that is no defect

    def allow_for_storing(self, stored: Format) -> None:
        """Widens the bar of a result that is returned in a narrower format than the others are."""
        step = self.truth.abs().nan_to_num_(0.0, 0.0).mul_(stored.eps).clamp_(min=stored.smallest)
        self.sigma, self.bound = torch.maximum(self.sigma, _SIGMA_PER_STEP * step), self.bound + step


class ErrorBars:
    """The truth at one point, with bars that more runs refine."""

    def __init__(
        self,
        run: Callable[[Sequence[Tensor], Sequence[Tensor], Grid | None], list[Tensor]],
        tensors: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        rounding: Format,
        max_error: float,
        seed: int = 0,
    ) -> None:
        """`run` gives the results as numbers, with every step rounded to the grid if it gets one."""
        self.run, self.tensors, self.cotangents = run, tensors, cotangents
        self.format, self.max_error = rounding, max_error
        self.truth = run(tensors, cotangents, None)
        self.bits = self.step_bits = bits_of(rounding)
        self._seeds = itertools.count(seed * 101 % 2**31)
        self._squares = [torch.zeros_like(result) for result in self.truth]
        self._runs = 0

    def _deviations(self, grid: Grid, *, redrawn: bool = False) -> list[Tensor]:
        """Returns how far one run lies from the truth, or 0 where it fails.

        `redrawn` takes other cotangents of the same sizes. These ones' terms may happen to be small where a
        kernel's are not. Their signs are random, so that a sum over a row is as large as its rounding errors
        make it, and such a run also lets the backward reuse rounded outputs.
        """
        cotangents, truth = self.cotangents, self.truth
        if redrawn and cotangents:
            cotangents = [
                u.to(torch.complex128 if u.is_complex() else torch.float64)
                * random_signed(u, grid.seed * 1009 + 2**31 + at)
                for at, u in enumerate(cotangents)
            ]
            grid = replace(grid, reuses_outputs=True)
            truth = attempt(lambda: self.run(self.tensors, cotangents, None)) or []
        # Rounding may leave the function's domain, as when it makes a matrix indefinite.
        results = attempt(lambda: self.run(self.tensors, cotangents, grid)) or []
        if any([t.shape for t in each] != [t.shape for t in self.truth] for each in (results, truth)):
            return [torch.zeros_like(exact) for exact in self.truth]
        return [a.sub_(b).nan_to_num_(0.0, 0.0, 0.0) for a, b in zip(results, truth, strict=True)]

    def _grid(self, step_bits: int) -> Grid:
        return Grid(self.format, self.bits, step_bits, next(self._seeds))

    def rounded_run(self) -> list[Tensor]:
        """Returns the results of one more sound version, which rounds every step in its own way."""
        deviations = self._deviations(self._grid(self.step_bits))
        return [deviation.add_(exact) for deviation, exact in zip(deviations, self.truth, strict=True)]

    def keep_steps_finer(self, native: Sequence[Tensor | None]) -> None:
        """Gives the steps more bits, if rounding them all loses far more than rounding the inputs does.

        No sound kernel keeps such steps, as a running sum is, in 16 bits. It may still be as noisy as the
        function is in its own dtype, whose results are `native`.
        """

        def medians(results: Iterable[Tensor]) -> Tensor:
            samples = (sample_of(each).abs().nan_to_num(0.0, 0.0) for each in results)
            values = [float(each.median()) if len(each) >= _ENOUGH_FOR_A_MEDIAN else 0.0 for each in samples]
            return torch.tensor(values, dtype=torch.float64)

        finest = max(self.bits, bits_of(FLOAT32))
        if finest == self.bits:
            return
        by_inputs = medians(self._deviations(self._grid(finest)))
        in_own_dtype = medians((b if a is None else a) - b for a, b in zip(native, self.truth, strict=True))
        limits = torch.maximum(NOISE_MARGIN * by_inputs, in_own_dtype)
        telling = (limits > 0) & (limits < medians(self.truth))
        for _ in range(_MOST_REFINEMENTS):
            deviations = self._deviations(self._grid(self.step_bits))
            excess = max(1.0, largest((medians(deviations) / limits)[telling]))
            more = min(round(math.log2(excess)), finest - self.step_bits)
            if not more:
                self._count(deviations)
                return
            self.step_bits += more

    def _count(self, deviations: Sequence[Tensor]) -> None:
        self._runs += 1
        for squares, deviation in zip(self._squares, deviations, strict=True):
            squares.addcmul_(deviation, deviation)

    def after(self, runs: int) -> list[Bar]:
        """Returns the bars once this many runs have been made in all. With none, they allow the least."""
        while self._runs < runs:
            self._count(self._deviations(self._grid(self.step_bits), redrawn=self._runs % 2 == 1))
        return list(map(self._bar, self.truth, self._squares))

    def _bar(self, truth: Tensor, squares: Tensor) -> Bar:
        """Returns a result's bar from its squared deviations, summed over the rounded runs."""
        sizes = truth.abs().nan_to_num_(0.0, 0.0)
        sigma = (squares / max(1, self._runs)).sqrt_()
        # A few runs can all fall close by chance. Its own rounding is sure, and so is its neighbours'.
        sigma = torch.maximum(torch.maximum(sigma, around(sigma)), sizes * 2.0**-self.bits / math.sqrt(3))
        sigma = torch.where(sizes > 0, sigma.clamp(min=self.format.smallest), sigma)
        size = torch.maximum(sizes, around(sizes))
        # Where the truth is exactly zero, a kernel may be left with its accumulator's rounding.
        residue = min(self.format.allowance, FLOAT32.allowance) * (typical(sample_of(sizes)) or 1.0)
        bound = torch.maximum(NOISIER * DEVIATIONS * sigma, allowed_error(self.format, self.max_error) * size)
        return Bar(truth, size, sigma, bound.clamp_(min=max(residue, self.format.smallest)))

    def _allow_any_winner(self, bar: Bar, deviation: Tensor, candidates: Tensor | bool) -> Tensor:
        """Marks the candidates that a run moved, and allows each the largest jump. Any may win a tie."""
        # Halfway, in bits, between a sigma and the far smaller move of an entry that is on no tie.
        least = 2.0 ** ((self.bits - _TIE_BITS) / 2) / (NOISIER * DEVIATIONS)
        moved: Tensor = (deviation > least * bar.bound) & candidates
        torch.maximum(bar.bound, moved * (_ROUGH_MARGIN * largest(deviation)), out=bar.bound)
        return moved

    def allow_for_ties(self, bars: Sequence[Bar]) -> list[Tensor]:
        """Widens the bars of entries on an exact tie or kink, and marks them. Any choice there is right."""
        tied = [torch.zeros_like(bar.truth, dtype=torch.bool) for bar in bars]
        for _ in range(_TIE_RUNS):
            grid = Grid(FLOAT64, _TIE_BITS, exact_bits(FLOAT64), next(self._seeds), breaks_ties=True)
            for bar, deviation, marks in zip(bars, self._deviations(grid), tied, strict=True):
                marks |= self._allow_any_winner(bar, deviation.abs_(), True)
                bar.sigma = torch.maximum(bar.sigma, deviation)
        return tied

    def widen(self, bars: Sequence[Bar], run: int) -> list[Tensor]:
        """Raises the bounds over the jumps that one of the `ROUGH_RUNS` shows. Returns what it allows."""
        inputs, steps = (max(_FEWEST_BITS, bits - _ROUGH_BITS) for bits in (self.bits, self.step_bits))
        grid = Grid(self.format, inputs, steps, next(self._seeds), breaks_ties=True, moves_one=run % 2 == 1)
        deviations = self._deviations(grid, redrawn=run % 3 == 2)
        for bar, deviation in zip(bars, deviations, strict=True):
            self._allow_any_winner(bar, deviation.abs(), bar.truth == 0)  # rounding ties it with the winner
            torch.maximum(bar.bound, deviation.mul_(_ROUGH_MARGIN).abs(), out=bar.bound)
        return deviations
