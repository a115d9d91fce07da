"""Whether the script's gradient of a parameter is the one that a replay gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from torch import Tensor

from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.ops.tensors import as_real, largest
from gradcheck_cli.results.phrases import percent, times_off
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NOISE_MARGIN, breach_limit, steady_limit
from gradcheck_cli.scan.step.large import inner_products

LEAST_ERROR = 1e-3  # that a step is blamed for. Smaller ones are for the checks of each op.
_PLANTED = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_ENTRIES_TO_AVERAGE = 16  # so many cannot share one rounding error by chance
_CLEAN = 0.02  # what a factor may leave unexplained, and still be called exact
_LARGEST_DENOMINATOR = 16


@dataclass(frozen=True)
class Fit:
    """One tensor as a multiple of another."""

    factor: float
    rest: float  # the norm of what that leaves, relative to the other's

    @classmethod
    def of(cls, tensor: Tensor, other: Tensor) -> Fit:
        own, shared, others = inner_products(tensor, other)
        if not others:
            return cls(1.0, math.inf if own else 0.0)
        factor = shared / others
        return cls(factor, math.sqrt(max(own / others - factor * factor, 0.0)))

    def is_about(self, factor: float) -> bool:
        return math.hypot(self.factor - factor, self.rest) <= BEYOND_ROUNDING * factor

    @property
    def error(self) -> float:
        return math.hypot(self.factor - 1, self.rest)


@dataclass(frozen=True)
class StepComparison:
    """One parameter's gradient in the script, against that of a replay."""

    fit: Fit  # of the script's gradient to the replay's
    worst: float  # entry's difference
    largest: float  # entry
    noise: float  # the worst entry's rounding, as a replay in a wider dtype shows it
    entries: int

    @classmethod
    def of(cls, scripts: Tensor, replays: Tensor, wide: Tensor) -> StepComparison:
        worst, noise = (difference_between(each, replays).size for each in (scripts, wide))
        return cls(Fit.of(scripts, replays), worst, largest(as_real(replays)), noise, replays.numel())

    def planted(self, error: float) -> StepComparison:
        """Returns it as it would be if the script's gradient were too large by this share."""
        fit = Fit(self.fit.factor * (1 + error), self.fit.rest)
        return replace(self, fit=fit, worst=max(0.0, error * self.largest - self.worst))


@dataclass(frozen=True)
class Limits:
    """How far apart they may be: at the worst entry, and by a factor that all entries share."""

    rounding: Format
    max_error: float
    floor: float  # what rounding leaves in a gradient that should be zero
    is_exact: bool  # the replay ran the script's own kernels, so even its kinks fell alike

    def _is_mostly_noise(self, compared: StepComparison) -> bool:
        return compared.largest <= NOISE_MARGIN * compared.noise + self.floor

    def are_exceeded_by(self, compared: StepComparison) -> bool:
        """Whether one entry is off by more than rounding explains, or all are off by one factor."""
        fit, explained = compared.fit, NOISE_MARGIN * compared.noise + self.floor
        if compared.worst <= self.floor:
            return False
        limit = breach_limit(self.rounding, self.max_error)
        if compared.worst > explained + limit * compared.largest and (
            self.is_exact or fit.error > max(BEYOND_ROUNDING, self.max_error)
        ):
            return True
        steady = max(LEAST_ERROR, steady_limit(self.rounding, self.max_error), NOISE_MARGIN * fit.rest)
        is_telling = compared.entries >= _ENTRIES_TO_AVERAGE or compared.worst > explained
        return abs(fit.factor - 1) > steady and is_telling and not self._is_mostly_noise(compared)

    def resolution(self, compared: StepComparison) -> float:
        """Returns the smallest planted error that would be seen, or 0 where that says nothing."""
        if self._is_mostly_noise(compared) or self.are_exceeded_by(compared):
            return 0.0
        return next((error for error in _PLANTED if self.are_exceeded_by(compared.planted(error))), 1.0)


def is_clipped(gradient: Tensor, unclipped: Tensor) -> bool:
    """Whether it is the other with its largest entries cut down to one bound."""
    if gradient.is_complex() or not (bound := float(gradient.abs().max())):
        return False
    return difference_between(gradient, unclipped.clamp(-bound, bound)).relative <= LEAST_ERROR


def in_words(fit: Fit, ranks: int = 1) -> str:
    """Returns a predicate such as "is exactly 1/2 of the derivative"."""
    if not math.isfinite(fit.rest):
        return "is not zero, though the derivative is"
    if fit.rest > max(abs(fit.factor - 1) / NOISE_MARGIN, LEAST_ERROR):
        return f"is {percent(fit.error)} off"
    exact = Fraction(fit.factor).limit_denominator(max(_LARGEST_DENOMINATOR, ranks))
    is_clean = fit.rest <= _CLEAN * max(abs(fit.factor), LEAST_ERROR)
    is_near = abs(fit.factor - exact) <= LEAST_ERROR * max(abs(fit.factor), 0.1) + fit.rest
    if exact == 1 or not (is_clean and is_near):
        return times_off(fit.factor)
    if exact in (0, -1):
        return "has the wrong sign" if exact else "is zero, though the derivative is not"
    why = f" (there are {ranks} ranks)" if ranks in (exact, 1 / exact) else ""
    return f"is exactly {exact} {'of' if abs(exact) < 1 else 'times'} the derivative{why}"
