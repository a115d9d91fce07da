"""One output or gradient of the op beside its error bars, and the way in which it disagrees."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import ResultReading
from gradcheck_cli.checks.reference.probes.bias import Bias, errors_of, excess_noise, total_size
from gradcheck_cli.checks.reference.probes.reruns import NOISE_DRAWS, OwnNoise
from gradcheck_cli.isolation.messages import Place
from gradcheck_cli.numerics.error_bars import NOISIER, Bar, around, sample_of
from gradcheck_cli.numerics.rounding import as_numbers
from gradcheck_cli.ops.tensors import gap, is_inexact, largest, typical
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import Format, coarsest, format_of
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    DEVIATIONS,
    GROSS_ERROR,
    MANY,
    error_bar,
    noise_bound,
    steady_limit,
)

# Another algorithm's rounding noise may be this many times the plain version's, as where it cancels terms.
MOST_OWN_NOISE = 16
_MOST_MISFITS = 0.01  # the share of entries that one factor may leave outside their bars


class Disagreement(NamedTuple):
    # Entries share a bias, are noisier in bulk, leave their bars one by one, or do not add up at a tie.
    kind: Literal["non-finite", "steady", "noisy", "entries", "total"]
    wrong: Tensor  # marks the entries
    bias: float = 0.0  # the relative error that they share
    factor: float | None = None  # set if they are the truth times a constant


class ResultErrors:
    def __init__(self, result: Tensor, bar: Bar, rounding: Format, max_error: float) -> None:
        """`rounding` is the format that the bar was made for."""
        self.given, self.bar, self.format = as_numbers([result])[0], bar, rounding
        self.max_error, self.shape = max_error, result.shape
        self.is_whole = not is_inexact(result)
        self.largest = math.inf if self.is_whole else torch.finfo(result.dtype).max
        stored = rounding if self.is_whole else coarsest(rounding, format_of(str(result.dtype)))
        if stored != rounding:
            bar.allow_for_storing(stored)
        # The bias that is no defect. An 8-bit format holds no constants, whose rounding that allows for.
        self.limit = min(steady_limit(stored, max_error), max(max_error, BEYOND_ROUNDING))
        self.has_own_noise, self._smooth_sigma = False, bar.sigma
        if self.is_whole:  # an index is right or wrong
            bar.bound.zero_()
            bar.sigma.zero_()
        self.errors = errors_of(self.given, bar, self.largest)
        self.off_smooth = self.outliers  # before any jump is allowed for
        self.wrong_total, self.tied = False, torch.zeros_like(self.off_smooth)
        self.weigh_again()

    def weigh_again(self) -> None:
        """Measures the noise and the bias against the present bars."""
        self.noisiness = excess_noise(self.errors, self.bar, self.max_error)
        self.bias = Bias(self.bar)
        self.bias.measure(self.given, self.bar.truth)
        self.steady = self.bias.suspects(self.limit)  # until more draws have sifted them

    def allow_for_equals(self, values: Tensor, tied: Tensor) -> None:
        """Allows a gradient that is missing at a tied input to be at any input of equal value instead."""
        self.tied = tied
        left = tied & (self.errors > self.bar.truth.abs() / NOISIER) & ~self.outliers
        if bool(left.any()):
            equal = self.outliers & torch.isin(values, values[left].unique())
            torch.maximum(self.bar.bound, equal * self.bar.bound[left].max(), out=self.bar.bound)

    @property
    def most_own_noise(self) -> Tensor:
        """The largest sigma that another algorithm's rounding may have, as where it cancels 16-bit terms."""
        usual = around(self._smooth_sigma)  # an entry's own may hold a jump
        return (MOST_OWN_NOISE * usual).clamp_(min=self.format.eps * largest(self.bar.truth))

    def allow_for_own_noise(self, noise: OwnNoise) -> None:
        """Widens the bars by the part of the error that changes when everything is rounded anew."""
        # Moving the inputs also parts ties, at which a fault then comes and goes.
        on_ties = self.tied & ~self.outliers
        sigma = torch.minimum(noise.sigma, self.most_own_noise).masked_fill_(on_ties, 0.0)
        # A mean within the scatter may be the bias of rounding itself, as when TF32 cuts bits off.
        by_rounding = error_bar(sigma) + noise_bound(sigma) / math.sqrt(NOISE_DRAWS)
        stays = noise.mean.abs() > self.bar.bound + by_rounding
        bound = (NOISIER * DEVIATIONS * sigma).masked_fill_(stays, 0.0)
        self.bar.sigma = torch.maximum(self.bar.sigma, sigma)
        self.bar.bound = torch.maximum(self.bar.bound, bound)
        self.off_smooth &= self.errors > bound
        self.wrong_total &= bool(self.off_smooth.any())
        self.has_own_noise = True
        self.weigh_again()

    @property
    def is_scattered(self) -> bool:
        """Whether its entries, one by one or in bulk, are further off than the bars allow."""
        return bool(self.outliers.any()) or self.noisiness > 1

    @property
    def disagrees(self) -> bool:
        return self.is_scattered or self.wrong_total or bool(self.steady.any())

    def off_along(self, direction: Tensor, by_rounding: float) -> bool:
        """Whether entries outside their bars add up to more error along it than rounding explains."""
        error = abs(float(((self.given - self.bar.truth) * direction).nansum()))
        steady = self.limit * float((self.bar.truth * direction).nan_to_num(0.0, 0.0, 0.0).norm())
        return bool(self.off_smooth.any()) and error > NOISIER * by_rounding + steady

    @property
    def outliers(self) -> Tensor:
        return self.errors > self.bar.bound

    @property
    def not_finite(self) -> Tensor:
        return self.errors.isinf()

    def _relative(self, errors: Tensor) -> float:
        return float(errors.sum()) / total if (total := total_size(self.bar.truth)) else 0.0

    @property
    def relative_error(self) -> float:
        """The error summed over all entries, relative to their summed size."""
        return self._relative(self.errors)

    @property
    def smooth_error(self) -> float:
        """The same without the entries that smooth noise does not explain."""
        return self._relative(self.errors.masked_fill(self.off_smooth, 0.0))

    def factor_on(self, entries: Tensor, values: Tensor) -> float:
        """Returns the factor on the truth that fits these entries of `values` best."""
        truth = self.bar.truth[entries]
        weights = truth / self.bar.bound[entries] ** 2
        return float((weights * values[entries]).nansum() / (weights * truth).nansum())

    def _as_factor(self, kind: Literal["steady", "entries"], wrong: Tensor) -> Disagreement | None:
        """Returns a disagreement if these entries are the truth times a constant, but for rounding."""
        bar, given = Bar(*(values[wrong] for values in vars(self.bar).values())), self.given[wrong]
        factor = self.factor_on(wrong, self.given)
        if not (math.isfinite(factor) and abs(factor - 1) > self.limit) or (len(given) < 2 < wrong.numel()):
            return None
        left = gap(given, factor * bar.truth) / max(1.0, abs(factor))
        misfits = float((left > bar.bound).double().mean())
        fits = misfits < _MOST_MISFITS and excess_noise(left, bar, self.max_error) < 1
        return Disagreement(kind, wrong, factor - 1, factor) if fits else None

    def disagreement(self) -> Disagreement | None:
        """Returns the simplest account of the errors, or None if the result is within its bars."""
        outliers, everywhere, is_noisy = self.outliers, torch.ones_like(self.outliers), self.noisiness > 1
        if self.not_finite.any():
            return Disagreement("non-finite", self.not_finite)
        if steady := self.bias.narrowest(self.steady):
            slices, bias = steady
            rest_is_off = (outliers & ~slices).any() or (is_noisy and 2 * slices.sum() < slices.numel())
            if not rest_is_off and (found := self._as_factor("steady", slices)):
                return found
            if not self.is_scattered:
                return Disagreement("steady", slices, bias)
            # Noise may have singled out some slices of a factor that is on the whole.
            if self.steady[0] and (found := self._as_factor("steady", everywhere)):
                return found
        if is_noisy and self.relative_error < GROSS_ERROR and 2 * outliers.sum() < outliers.numel():
            return Disagreement("noisy", everywhere)
        if outliers.any():
            return self._as_factor("entries", outliers) or Disagreement("entries", outliers)
        return Disagreement("total", self.off_smooth) if self.wrong_total else None

    def summed_up(
        self, name: str, place: Place | None, found: Finding | None, native: Tensor | None
    ) -> ResultReading:
        """Returns the plain data that the report needs: any finding, and how fine the comparison was."""
        truth, error = self.bar.truth, self.smooth_error
        undefined = int((truth.isnan() | (truth.isinf() & (self.given != truth))).sum())
        reading = ResultReading(name, place, self.format, found, undefined, self.has_own_noise)
        # A gradient that is all cancellation, as a bias's before a norm, is nothing but rounding.
        if self.is_whole or not total_size(truth) or self._relative(self.bar.sigma) > MANY:
            return reading
        if native is not None:
            theirs = self._relative(errors_of(native, self.bar, self.largest))
            reading = replace(reading, native_relative_error=theirs)
        finest = self.limit + 2 * min(error, float(self.bias.standard_error[0]))
        jumps = self.off_smooth & (self.errors > BEYOND_ROUNDING * typical(sample_of(truth)))
        resolution = error if error > BEYOND_ROUNDING else finest
        return replace(reading, relative_error=error, resolution=resolution, on_jumps=int(jumps.sum()))
