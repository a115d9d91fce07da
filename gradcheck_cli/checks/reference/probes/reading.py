"""One output or gradient of the op beside its error bars, and what to say of a disagreement."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import Disagreement, Doubt, Kind, ResultReading, shared_error_limit
from gradcheck_cli.checks.reference.probes.bias import Bias, EntryGroup, errors_of, excess_noise, noise_ratio
from gradcheck_cli.checks.reference.probes.region import region_of
from gradcheck_cli.checks.reference.probes.reruns import OwnNoise
from gradcheck_cli.isolation.messages import Place
from gradcheck_cli.numerics.error_bars import NOISIER, Bar, around, sample_of
from gradcheck_cli.numerics.rounding import as_numbers
from gradcheck_cli.ops.tensors import gap, is_inexact, largest, typical
from gradcheck_cli.rounding.formats import Format, coarsest, format_of
from gradcheck_cli.rounding.tolerances import (
    BEYOND_ROUNDING,
    DEVIATIONS,
    GROSS_ERROR,
    MANY,
    NEGLIGIBLE,
    NOISE_MARGIN,
    error_bar,
    noise_bound,
)

# Another algorithm's rounding noise may be this many times the plain version's, as where it cancels terms.
MOST_OWN_NOISE = 16
_MOST_MISFITS = 0.01  # the share of entries that one factor may leave outside their bars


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
        self.limit = shared_error_limit(stored, max_error)
        self.has_own_noise, self._smooth_sigma = False, bar.sigma
        if self.is_whole:  # an index is right or wrong
            bar.bound.zero_()
            bar.sigma.zero_()
        self.errors = errors_of(self.given, bar, self.largest)
        self._outside = self.outliers  # before any jump is allowed for
        self.outside_smooth_bars = int(self._outside.sum())
        self.wrong_total, self.tied = False, torch.zeros_like(self._outside)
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
        by_rounding = error_bar(sigma) + noise_bound(sigma) / math.sqrt(noise.draws)
        stays = noise.mean.abs() > self.bar.bound + by_rounding
        bound = (NOISIER * DEVIATIONS * sigma).masked_fill_(stays, 0.0)
        self.bar.sigma, self.bar.bound = (
            torch.maximum(self.bar.sigma, sigma),
            torch.maximum(self.bar.bound, bound),
        )
        self._outside &= self.errors > bound
        self.outside_smooth_bars = int(self._outside.sum())
        self.wrong_total &= bool(self.outside_smooth_bars)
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
        return bool(self.outside_smooth_bars) and error > NOISIER * by_rounding + steady

    @property
    def outliers(self) -> Tensor:
        return self.errors > self.bar.bound

    @property
    def not_finite(self) -> Tensor:
        return self.errors.isinf()

    def relative_error(self, errors: Tensor) -> float:
        total = float(self.bar.truth.abs().nan_to_num(0.0, 0.0).sum())
        return float(errors.sum()) / total if total else 0.0

    def _in_slices(self, found: EntryGroup) -> Tensor:
        marks = torch.ones_like(self.given, dtype=torch.bool)
        if found.axis is None:
            return marks
        return marks.logical_not().index_fill(
            found.axis, torch.tensor(found.indices, device=marks.device), True
        )

    def _factor(self, wrong: Tensor) -> float | None:
        """Returns the constant by which the truth is multiplied here, if that leaves only rounding."""
        bar = Bar(*(values[wrong] for values in vars(self.bar).values()))
        given, weights = self.given[wrong], bar.truth / bar.bound**2
        factor = float((weights * given).nansum() / (weights * bar.truth).nansum())
        if not (math.isfinite(factor) and abs(factor - 1) > self.limit) or (len(given) < 2 < wrong.numel()):
            return None
        left = gap(given, factor * bar.truth) / max(1.0, abs(factor))
        fits = (
            float((left > bar.bound).double().mean()) < _MOST_MISFITS
            and excess_noise(left, bar, self.max_error) < 1
        )
        return factor if fits else None

    def disagreement(self, name: str, native: Tensor | None) -> Disagreement | None:
        """Returns the kind, place and size of the error, or None if the result is within its bars."""
        outliers, steady = self.outliers, self.bias.narrowest(self.steady)
        slices = self._in_slices(steady) if steady else outliers
        if self.noisiness > 1 and 2 * slices.sum() < slices.numel():
            steady = None  # the rest is off too
        factor = self._factor(slices) if steady and not bool((outliers & ~slices).any()) else None
        if factor is None and self.steady[0] and self.is_scattered:
            # Noise may have singled out some slices of a factor that is on the whole.
            everywhere = torch.ones_like(outliers)
            if (factor := self._factor(everywhere)) is not None:
                steady, slices = EntryGroup(None, [], factor - 1), everywhere
        kind: Kind
        amount = 0.0
        if bool(self.not_finite.any()):
            kind, wrong, factor = "non-finite", self.not_finite, None
        elif steady and (factor is not None or not (bool(outliers.any()) or self.noisiness > 1)):
            amount = steady.bias if factor is None else factor - 1
            kind, wrong = "steady", slices
        elif (
            self.noisiness > 1
            and self.relative_error(self.errors) < GROSS_ERROR
            and 2 * outliers.sum() < outliers.numel()
        ):
            kind, wrong, amount = "noisy", torch.ones_like(outliers), noise_ratio(self.errors, self.bar)
        elif bool(outliers.any()):
            kind, wrong, factor = "entries", outliers, self._factor(outliers)
        elif self.wrong_total:
            kind, wrong, factor = "total", self._outside, None
        else:
            return None
        worst = int(torch.where(wrong, (self.errors / self.bar.bound).nan_to_num(0.0), -1.0).argmax())
        given, truth, bound = (
            float(v.flatten()[worst]) for v in (self.given, self.bar.truth, self.bar.bound)
        )
        marks, relative = (
            v.reshape(*self.shape, -1).amax(-1)
            for v in (wrong, self.errors / torch.maximum(self.bar.size, self.bar.bound))
        )
        worst_error = largest(relative[marks]) if factor is None else abs(factor - 1)
        return Disagreement(
            kind,
            amount=amount,
            factor=factor,
            region=region_of(marks, relative, name),
            element=[int(index) for index in np.unravel_index(worst, wrong.shape)][: len(self.shape)],
            given=given,
            truth=truth,
            bound=bound,
            error=None if kind == "non-finite" else abs(amount) if kind == "steady" else worst_error,
            doubt=None if native is None else self._doubt(kind, wrong, native),
        )

    def _doubt(self, kind: Kind, wrong: Tensor, native: Tensor) -> Doubt | None:
        """Returns why the error proves nothing, if the plain version errs alike in the op's dtype."""
        if kind != "noisy" and self._is_like(native, wrong):
            return "like-native"
        theirs = errors_of(native, self.bar, self.largest).nan_to_num_(0.0, 0.0)
        if kind == "noisy":
            own, control = self.noisiness, excess_noise(theirs, self.bar, self.max_error)
        elif kind == "entries":
            own, control = (largest(errors / self.bar.bound) for errors in (self.errors, theirs))
        elif kind == "steady":
            weights = self.bar.truth[wrong] / self.bar.bound[wrong] ** 2
            truth = float((weights * self.bar.truth[wrong]).nansum())
            own, control = (
                abs(float((weights * values[wrong]).nansum()) / truth - 1) / self.limit
                for values in (self.given, native)
            )
        else:
            return None
        return "control" if control > max(1.0, own / NOISE_MARGIN) else None

    def has_error_of_its_own(self, noise: OwnNoise, native: Tensor) -> bool:
        """Whether its error survives new rounding, and differs from the plain version's error."""
        wrong = self.outliers if self.noisiness <= 1 else torch.ones_like(self.outliers)
        own, theirs = (
            (values - self.bar.truth)[wrong].nan_to_num_(0.0, 0.0, 0.0) for values in (self.given, native)
        )
        stays = NOISIER * (own - noise.mean[wrong]).norm() < own.norm()
        return bool(stays and NOISIER * (own * theirs).sum() < own.square().sum())

    def _is_like(self, native: Tensor, wrong: Tensor) -> bool:
        """Whether the wrong entries are far closer to the plain version's than to the truth."""
        if bool(self.not_finite.any()):
            return not bool(native[wrong].isfinite().any())
        return float(gap(self.given, native)[wrong].sum()) < NEGLIGIBLE * float(self.errors[wrong].sum())

    def summed_up(self, name: str, place: Place | None, native: Tensor | None) -> ResultReading:
        """Returns the plain data that the report needs: any disagreement, and how fine the comparison was."""
        truth = self.bar.truth
        undefined = truth.isnan() | (truth.isinf() & (self.given != truth))
        found = ResultReading(
            name,
            place,
            self.format,
            self.disagreement(place.name if place else "output", native),
            undefined=int(undefined.sum()),
            own_noise=self.has_own_noise,
        )
        # A gradient that is all cancellation, as a bias's before a norm, is nothing but rounding.
        if (
            self.is_whole
            or self.relative_error(self.bar.sigma) > MANY
            or not bool(truth.nan_to_num(0.0, 0.0, 0.0).any())
        ):
            return found
        relative_error = self.relative_error(self.errors * ~self._outside)
        far = self.errors > BEYOND_ROUNDING * typical(sample_of(truth))
        return replace(
            found,
            relative_error=relative_error,
            native_relative_error=0.0
            if native is None
            else self.relative_error(errors_of(native, self.bar, self.largest)),
            resolution=relative_error
            if relative_error > BEYOND_ROUNDING
            else self.limit + 2 * min(relative_error, float(self.bias.standard_error[0])),
            on_jumps=int((self._outside & far).sum()),
        )
