"""What counts as a small or a large error, and pytest's words for `assert error < bound`.

The text seldom shows how large the values are. The bound may be a multiple of torch's own error.
"""

from __future__ import annotations

import math

from gradcheck_cli.explain.arrays import NUMBER, entry_from
from gradcheck_cli.explain.failure import Guess, Interpretation, LoggedSetup, undecided
from gradcheck_cli.explain.kernel_tests.subject import reading_of_assertion
from gradcheck_cli.explain.log import Log

_REST_OF_A_TENSOR = r"(?:,[^()]{0,120})?\)"
FAILED_BOUND = (
    rf"assert (?:tensor\(|np\.float\d\d\()?(?=\d\.|\d\d|\de|nan|inf)({NUMBER})(?:{_REST_OF_A_TENSOR})? <=? "
    rf"\({{0,2}}({NUMBER})(?: \* ({NUMBER})\)(?: \+ ({NUMBER}))?)?"
)
NARROW_MISS = 3  # times the bound: a bound set just above the usual noise is missed by this on another seed
FAR = 10  # times the bound, or times the error of a sibling
GROSS = 0.1  # tests draw their inputs near 1, and no dtype's rounding loses a tenth of that


def is_last_bits(difference: float) -> bool:
    """Whether it is 1 or 3 times a power of two, as between two close numbers of one format."""
    mantissa = math.frexp(difference)[0]
    return any(math.isclose(mantissa, short, rel_tol=1e-5) for short in (0.5, 0.75, 1.0))


def read_bound(log: Log, earliest: int, position: int, end: int, setup: LoggedSetup) -> Interpretation | None:
    stated = log.search(FAILED_BOUND, position, end)
    if stated is None:
        return None
    error, bound = float(stated[1]), float(stated[2]) * float(stated[3] or 1) + float(stated[4] or 0)
    quote = [entry_from(stated, 1)]
    why = f"The error is {error:.4g} against a bound of {bound:.4g}"
    if not math.isfinite(error):
        why = "The error is not finite. That is usually the op's doing, but check the reference too."
        guess = Guess("wrong-gradient", "non-finite", "low", why, ("error", "memory"), quote=quote)
    elif error > max(FAR * bound, GROSS):
        # A bound that is a multiple of another implementation's error already allows for rounding.
        sure = stated[3] is not None and float(stated[3]) > 0
        why += ": far more than rounding adds."
        guess = Guess(
            "wrong-gradient", "value", "medium" if sure else "low", why, ("precision",), quote=quote
        )
    elif error <= NARROW_MISS * bound:
        why += ". Such a narrow miss is usually rounding."
        guess = Guess("precision", "roundoff", "low", why, ("wrong-gradient",), quote=quote)
    else:
        why += ". That fits a bound too tight for the dtype, and also a small error in the op."
        guess = undecided(why, "precision", "wrong-gradient", quote=quote)
    return reading_of_assertion(log, earliest, position, guess)
