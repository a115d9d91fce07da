"""What counts as a small or a large error where the text does not show how large the values are."""

from __future__ import annotations

import math

NARROW_MISS = 3  # times the bound: a bound set just above the usual noise is missed by this on another seed
FAR = 10  # times the bound, or times the error of a sibling
GROSS = 0.1  # tests draw their inputs near 1, and no dtype's rounding loses a tenth of that


def is_last_bits(difference: float) -> bool:
    """Whether it is 1 or 3 times a power of two, as between two close numbers of one format."""
    mantissa = math.frexp(difference)[0]
    return any(math.isclose(mantissa, short, rel_tol=1e-5) for short in (0.5, 0.75, 1.0))
