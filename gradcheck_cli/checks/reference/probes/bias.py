"""Three ways in which a result can disagree with its error bars: in single entries, in bulk, and steadily."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradcheck_cli.numerics.error_bars import NOISIER, Bar, sample_of
from gradcheck_cli.ops.tensors import gap
from gradcheck_cli.rounding.tolerances import DEVIATIONS, NOISE_MARGIN

_MEDIAN_OF_NORMAL = 0.6745  # of its absolute value, in sigmas
_FAVOUR_FOR_THE_WHOLE = 1.25  # slices must explain this much more than one factor on the whole tensor


def total_size(values: Tensor) -> float:
    """Returns the sum of the finite magnitudes."""
    return float(values.abs().nan_to_num_(0.0, 0.0).sum())


def errors_of(given: Tensor, bar: Bar, largest: float = math.inf) -> Tensor:
    """Returns |given - truth|. It is 0 where the truth is no number, or overflows `largest` as given does."""
    overflows = (bar.truth.abs() + bar.bound > largest) & (given == bar.truth.sign() * math.inf)
    undefined = bar.truth.isnan() | (bar.truth.isinf() & given.isfinite())
    return gap(given, bar.truth).masked_fill_(overflows | undefined, 0.0)


def excess_noise(errors: Tensor, bar: Bar, max_error: float) -> float:
    """Returns how many times noisier the typical entry is than a sound kernel's can be.

    A long sum that is kept in 16 bits shows here, although no one entry stands out.
    """
    error, sigma, size = map(sample_of, (errors, bar.sigma, bar.size))
    rounded = sigma > 0
    if not (count := int(rounded.sum())):
        return 0.0
    # The median of a few entries is little surer than one entry.
    most = NOISIER * max(_MEDIAN_OF_NORMAL, DEVIATIONS / math.sqrt(count))
    return float((error / torch.maximum(most * sigma, max_error * size))[rounded].median())


def noise_ratio(errors: Tensor, bar: Bar) -> float:
    """Returns the typical error in units of a plain version's, which rounds every step."""
    error, sigma = sample_of(errors), sample_of(bar.sigma)
    return float((error / sigma)[sigma > 0].median()) / _MEDIAN_OF_NORMAL


def _by_slice(values: Tensor) -> Tensor:
    """Returns the sum of all entries, and then that of each index along each axis."""
    padded, axes = values.unsqueeze(-1), range(values.dim() + 1)  # a sum over no axes would take them all
    sums = [padded.sum([other for other in axes if other != axis]) for axis in axes[:-1]]
    return torch.cat([values.sum().reshape(1), *sums])


class Bias:
    """The relative error that entries share, in the whole result and in each slice of it.

    It is a regression on the truth, so it finds a 1% factor long before any entry leaves its bar.
    """

    def __init__(self, bar: Bar) -> None:
        self._sigma = bar.sigma
        # Below its own noise an entry may well be lost, as a saturated tanh's slope is.
        telling = (bar.truth.abs() > NOISE_MARGIN * bar.sigma) & bar.truth.isfinite()
        self._weights = torch.where(telling, bar.sigma**-2, 0.0).nan_to_num_(0.0, 0.0)
        self.standard_error = _by_slice(self._weights * bar.truth.nan_to_num(0.0, 0.0, 0.0) ** 2).rsqrt()
        self._draws: list[Tensor] = []

    def measure(self, given: Tensor, truth: Tensor) -> None:
        """Adds one draw. An entry counts only up to its bound, since a kink may have sent it far."""
        most = NOISIER * DEVIATIONS * self._sigma
        errors, truth = (given - truth).nan_to_num_(0.0, 0.0, 0.0), truth.nan_to_num(0.0, 0.0, 0.0)
        weighed = self._weights * truth
        self._draws.append(
            (_by_slice(weighed * errors.clamp_(-most, most)) / _by_slice(weighed * truth)).nan_to_num_(0.0)
        )

    def scatter(self) -> Tensor:
        """Returns each slice's root mean square over the draws."""
        return torch.stack(self._draws).square().mean(0).sqrt()

    def suspects(self, limit: float | Tensor) -> Tensor:
        """Marks the slices that are past the limit in the first draw, and on average since."""
        first, mean = self._draws[0], torch.stack(self._draws).mean(0)
        significant = first.abs() > DEVIATIONS * self.standard_error
        significant[0] = True
        return significant & (first.abs() > limit) & (mean * first.sign() > limit)

    def proven(self, limit: float) -> Tensor:
        """Marks the suspects whose draws scatter too little for one constant's rounding to explain them."""
        draws = torch.stack(self._draws)
        least = draws.mean(0).abs() - DEVIATIONS * draws.std(0) / math.sqrt(len(draws))
        return self.suspects(limit) & (least > limit / 2)

    def narrowest(self, marked: Tensor) -> tuple[Tensor, float] | None:
        """Returns the entries of those marked slices on which one factor explains most, and their bias."""
        means, weights = torch.stack(self._draws).mean(0), self.standard_error**-2
        whole, start = torch.ones_like(self._sigma, dtype=torch.bool), 1
        found = [(float(weights[0]) * _FAVOUR_FOR_THE_WHOLE, whole, float(means[0]))] if marked[0] else []
        for axis, length in enumerate(whole.shape):
            marks, biases, weight = (each[start : start + length] for each in (marked, means, weights))
            start += length
            if marks.any():
                # The rest of the tensor dilutes a slice's bias, and so does noise that marks a few others.
                strong = marks & (biases.abs() > biases[marks].abs().quantile(0.9) / NOISIER)
                entries = (whole.movedim(axis, -1) & strong).movedim(-1, axis)
                found.append((float(weight[strong].sum()), entries, float(biases[strong].median())))
        return max(found, key=lambda each: each[0] * each[2] ** 2)[1:] if found else None
