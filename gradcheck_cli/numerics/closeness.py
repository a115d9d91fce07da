"""Whether results that ought to be the same are equal up to rounding.

There is one measure: the worst entry's difference, relative to the largest entry of either result. The limits
in `tolerances.py` are meant for it. A norm would let one lost update drown among the entries that agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, gap, is_inexact, largest
from gradcheck_cli.rounding.formats import FLOAT64, Format, coarsest, format_of
from gradcheck_cli.rounding.tolerances import exceeds_reordering

NUMBERS_AT_ONCE = 2**22  # widened to float64 together, which bounds the memory that a comparison takes


class Difference(NamedTuple):
    size: float = 0.0  # infinite if the shapes differ, or only one result is finite at an entry
    magnitude: float = 0.0  # of the largest finite entry
    entry: int = 0  # where it is worst, among the flattened real numbers

    @property
    def relative(self) -> float:
        return self.size / (self.magnitude or 1.0)


def difference_between(first: Tensor, second: Tensor) -> Difference:
    """Returns the worst entry's difference. Equal NaNs and infinities agree."""
    if first.shape != second.shape:
        return Difference(math.inf, 1.0)
    first, second = as_real(first.detach()), as_real(second.detach().to(first.device))
    if first.dtype == second.dtype and torch.equal(first, second):
        return Difference()
    size, magnitude, entry = 0.0, 0.0, 0
    first, second = first.flatten(), second.flatten()
    for start in range(0, len(first), NUMBERS_AT_ONCE):
        a, b = (each[start : start + NUMBERS_AT_ONCE].double() for each in (first, second))
        worst, where = gap(a, b).max(0)
        if float(worst) > size:
            size, entry = float(worst), start + int(where)
        magnitude = max(magnitude, largest(a), largest(b))
    return Difference(size, magnitude, entry)


def relative_difference(firsts: Iterable[Tensor | None], seconds: Iterable[Tensor | None]) -> float:
    """Returns the largest relative difference among the pairs that have both their tensors."""
    pairs = [(a, b) for a, b in zip(firsts, seconds, strict=False) if a is not None and b is not None]
    return max((difference_between(a, b).relative for a, b in pairs), default=0.0)


def equal_up_to_rounding(
    firsts: Sequence[Tensor], seconds: Sequence[Tensor], rounding: Format = FLOAT64
) -> bool:
    """Whether each pair differs by no more than the order of a sum explains.

    Each is held to its own dtype, or to `rounding` if the op computes in something coarser.
    """

    def agree(first: Tensor, second: Tensor) -> bool:
        own = [format_of(str(each.dtype)) for each in (first, second) if is_inexact(each)]
        relative = difference_between(first, second).relative
        return not (exceeds_reordering(relative, coarsest(rounding, *own)) if own else relative)

    return len(firsts) == len(seconds) and all(map(agree, firsts, seconds))


def atols_that_catch(given: Tensor, expected: Tensor, rtol: float, errors: Sequence[float]) -> Tensor:
    """Returns, for each relative error, the atol below which `allclose` would notice it in these vectors.

    The error is planted in `given`, and must be noticed whether that makes it too large or too small.
    """
    sizes = torch.tensor(errors, dtype=torch.float64, device=given.device)[:, None]
    too_large, too_small = (
        ((given * (1 + side * sizes) - expected).abs() - rtol * expected.abs()).nan_to_num(0.0).amax(1)
        for side in (1, -1)
    )
    return torch.minimum(too_large, too_small)
