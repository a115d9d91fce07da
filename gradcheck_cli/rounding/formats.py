"""The floating-point formats, and how much error each one's rounding explains."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    eps: float  # the spacing of numbers just above 1
    allowance: float  # error of a sound backward, relative to the entries around
    reordering: float  # spread of a reordered sum, relative to the largest result
    smallest: float  # the spacing of numbers near 0

    @property
    def is_narrow(self) -> bool:
        """Whether it has fewer bits than float32, in which its sums are then kept."""
        return self.eps > FLOAT32.eps

    @property
    def is_eight_bit(self) -> bool:
        """Whether it is coarser than any 16-bit format. Such a format only stores numbers."""
        return self.eps > BFLOAT16.eps

    @property
    def typical_error(self) -> float:
        """The relative error of an ordinary forward: one final rounding in a narrow format, else a dozen."""
        return self.eps * (2 if self.is_narrow else 16)

    @property
    def shift_above_noise(self) -> float:
        """A relative change in an input that stands far clear of rounding, and is still small."""
        return float(min(self.eps**0.25, 0.25))


# A long float32 formula loses hundreds of ulps. The 16-bit types accumulate in float32 and lose a few.
FLOAT64 = Format("float64", 2.0**-52, 2.0**-42, 2.0**-40, 2.0**-1074)
FLOAT32 = Format("float32", 2.0**-23, 2.0**-14, 2.0**-14, 2.0**-149)
TF32 = Format("TF32", 2.0**-10, 2.0**-8, 2.0**-8, 2.0**-136)
FLOAT16 = Format("float16", 2.0**-10, 2.0**-8, 2.0**-5, 2.0**-24)
BFLOAT16 = Format("bfloat16", 2.0**-7, 2.0**-6, 2.0**-3, 2.0**-133)

_BY_DTYPE = {
    "float64": FLOAT64,
    "complex128": FLOAT64,
    "float32": FLOAT32,
    "complex64": FLOAT32,
    "float16": FLOAT16,
    "complex32": FLOAT16,
    "bfloat16": BFLOAT16,
    "bcomplex32": BFLOAT16,
}


def format_of(dtype: str) -> Format:
    """Raises ValueError for a dtype whose rounding is not known, since a guess would excuse or blame."""
    name = dtype.removeprefix("torch.")
    if name in _BY_DTYPE:
        return _BY_DTYPE[name]
    if not (bits := re.match(r"float\d+_e(\d+)m(\d+)", name)):
        raise ValueError(f"gradcheck-doctor does not know how {name} rounds")
    exponent, eps = int(bits[1]), 2.0 ** -int(bits[2])
    scale = eps / BFLOAT16.eps  # it loses as many units as bfloat16 does
    smallest = eps * 2.0 ** (2 - 2 ** (exponent - 1))
    return Format(name, eps, scale * BFLOAT16.allowance, min(1.0, scale * BFLOAT16.reordering), smallest)


def coarsest(*formats: Format) -> Format:
    return max(formats, key=lambda candidate: candidate.eps)


def widest_dtype(dtype: str) -> str:
    return "complex128" if dtype.startswith("complex") else "float64"
