"""Where in a tensor the wrong entries lie."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradcheck_cli.checks.reference.data import Region, Span
from gradcheck_cli.numerics.error_maps import tensor_map
from gradcheck_cli.rounding.tolerances import DEVIATIONS

_MOST_LISTED = 6
_LARGEST_SHOWN = 1e6  # a relative error; an infinite one is drawn as this


def _span(wrong: Tensor, axis: int, count: int) -> Span | None:
    """Returns the indices on this axis that hold every wrong entry, unless chance would do that too."""
    length = wrong.shape[axis]
    hit = wrong.movedim(axis, 0).reshape(length, -1).any(1).nonzero()[:, 0].tolist()
    step = math.gcd(*(index - hit[0] for index in hit)) or 1
    share = ((hit[-1] - hit[0]) // step + 1) / length
    is_chance = share == 1 or -(count - 1) * math.log(share) < DEVIATIONS
    # One wrong row is many wrong entries, and says nothing of the rows between two such.
    is_scattered = 2 * len(hit) <= share * length or (step > 1 and len(hit) < 3)
    return None if is_chance or is_scattered else Span(axis, hit[0], hit[-1], step)


def region_of(wrong: Tensor, relative_errors: Tensor, name: str) -> Region:
    count = int(wrong.sum())
    spans = [span for axis in range(wrong.dim()) if (span := _span(wrong, axis, count))]
    entries = tuple(map(tuple, wrong.nonzero().tolist())) if count <= _MOST_LISTED else ()
    errors = torch.where(wrong, relative_errors.nan_to_num(0.0).clamp(max=_LARGEST_SHOWN), 0.0)
    return Region(
        tuple(wrong.shape),
        count,
        tuple(spans),
        entries,
        None if count == wrong.numel() else tensor_map(errors, name, [span.axis for span in spans]),
    )
