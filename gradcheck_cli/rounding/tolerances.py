"""Every rule about rounding and noise that more than one check relies on, each with its reason."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from gradcheck_cli.rounding.formats import BFLOAT16, Format

if TYPE_CHECKING:
    from torch import Tensor

Amount = TypeVar("Amount", float, "Tensor")

# Normal noise passes this many standard deviations once in 500 million. A Jacobian has millions of entries.
DEVIATIONS = 6.0
# Noise is only estimated. A measurement stands clear of it, or of an error bar, at this many times its size.
NOISE_MARGIN = 4.0
# The units in the last place that a few operations lose. Moving an input by as many rounds them anew.
FEW_ULPS = 4.0
# An error that gets no closer look counts only at this many times the allowed one.
LIMIT_MARGIN = 4.0
# One measurement this many times another has a different cause.
MANY = 100.0
# A share of a limit that is too small to change which side of it a measurement falls on.
NEGLIGIBLE = 1 / 8
# The share of entries that must agree. The rest may lie on kinks.
NEARLY_ALL = 0.9
# No rounding in a sound op, even in bfloat16, gives a relative error this large.
BEYOND_ROUNDING = 0.05
# Nothing is cleared unless a relative error of this size would have shown.
GROSS_ERROR = 0.2
# Multiplying a cotangent by this, which is no power of two, changes a backward's rounding and nothing else.
REROUNDING = 0.7
# What shows in this many tries in a row is no race, which spares one call and strikes the next in at most one
# try of four. Only an op that shows it every time pays for them all.
TRIES_IN_A_ROW = 10
# Another layout may take another algorithm, so a smaller difference between equivalent calls proves nothing.
_LEAST_BREACH = 1e-3
# Stochastic rounding, or an unlucky sum among millions, stays below this.
_LEAST_LOST_UPDATE = 0.01
# A range seen in a few dozen draws is widened by this share at each end, for the draws that were not made.
_RANGE_PADDING = 0.25


def noise_bound(sigma: Amount) -> Amount:
    """Returns the most that noise with this standard deviation explains."""
    return DEVIATIONS * sigma


def error_bar(sigma: Amount) -> Amount:
    """Returns the ± to quote. Twice this is the bound, and what lies between is worth a closer look."""
    return noise_bound(sigma) / 2


def allowed_error(rounding: Format, max_error: float) -> float:
    """Returns the relative error of a gradient that is no defect."""
    return max(max_error, rounding.allowance)


def steady_limit(rounding: Format, max_error: float) -> float:
    """Returns the relative error, shared by many entries, that is no defect.

    Rounding errors average out, except those of constants such as 1/sqrt(d). Two of them stay within eps.
    """
    return max(max_error, rounding.eps if rounding.eps >= BFLOAT16.eps else rounding.allowance)


def exceeds_reordering(relative: float, rounding: Format) -> bool:
    """Whether two runs on the same inputs differ by more than the order of a sum explains."""
    return relative > rounding.reordering


def lost_update_limit(rounding: Format) -> float:
    """Returns the relative difference that convicts even if seen only once, or beside random numbers."""
    return max(_LEAST_LOST_UPDATE, LIMIT_MARGIN * rounding.reordering)


def breach_limit(rounding: Format, max_error: float) -> float:
    """Returns the relative difference between equivalent calls that breaks autograd's rules."""
    return max(_LEAST_BREACH, max_error, LIMIT_MARGIN * rounding.allowance)


def distance_from_range(value: float, low: float, high: float) -> float:
    """Returns how far a value lies outside the range of a sample."""
    padding = _RANGE_PADDING * (high - low)
    return max(0.0, low - padding - value, value - high - padding)
