"""Numbers and lists as a person would write them."""

from __future__ import annotations

import decimal
import math
from collections.abc import Sequence

_ROUND = (1, 2, 5, 10)
_LEAST_FACTOR = 1.1  # a ratio nearer to 1 reads better as a percentage


def number(value: float, digits: int = 3) -> str:
    text = f"{value + 0.0:.{digits}g}"
    if 0 < abs(value) < 0.01 and math.isfinite(value):
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        text = f"{float(mantissa):g}e{exponent}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def apart(first: float, second: float) -> tuple[str, str]:
    """Both numbers, with enough digits to show how they differ."""
    size = max(abs(first), abs(second))
    close = math.isfinite(first - second) and first != second
    digits = min(12, max(3, 2 + math.ceil(math.log10(size / abs(first - second))))) if close else 3
    return number(first, digits), number(second, digits)


def percent(share: float, digits: int = 3) -> str:
    share = float(f"{share:.{digits}g}")
    if 10 <= share < 1e4:
        return f"{share * 100:,.0f}%"
    return f"{share * 100:.3g}%" if 1e-6 <= share < 10 else f"{number(share * 100, 2)}%"


def times_off(factor: float, *, roughly: bool = False) -> str:
    """Returns what to say of a value that is the right one times `factor`, as in "is 1.5 times too large"."""
    if factor == 0:
        return "is zero"
    size = abs(factor)
    ratio, way = (size, "large") if size > 1 else (1 / size, "small")
    digits, about = (2, "about ") if roughly else (3, "")
    amount = (
        f"{number(ratio, digits)} times" if ratio >= _LEAST_FACTOR else percent(abs(size - 1), digits - 1)
    )
    if factor > 0:
        return f"is {about}{amount} too {way}"
    return (
        "has the wrong sign"
        if round(size, 2) == 1
        else f"has the wrong sign and is {about}{amount} too {way}"
    )


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(items: Sequence[str], most: int | None = None) -> str:
    """Returns "a, b and c". Past `most` items, the rest are only counted."""
    if most is not None and len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def at_most(lines: list[str], most: int | None) -> list[str]:
    """Returns the first lines, and one that counts the rest."""
    if most is None or len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"and {len(lines) - most:,} more"]


def _round_numbers_near(value: float) -> list[float]:
    exponent = math.floor(math.log10(value))
    return [float(f"{mantissa}e{exponent}") for mantissa in _ROUND]


def round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    return (
        min(n for n in _round_numbers_near(value) if n >= value * (1 - 1e-9)) if 0 < value < 1e300 else value
    )


def round_down(value: float) -> float:
    return max(n for n in _round_numbers_near(value) if n <= value * (1 + 1e-9)) if 0 < value < 1e300 else 0.0


def python_number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def round_up_to_two_digits(value: float) -> float:
    return float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(repr(float(value))))
