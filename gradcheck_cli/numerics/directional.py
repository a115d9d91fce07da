"""A directional derivative from five points on a line, with a bound on its error."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# How many times larger `roughness` is than the error of `value`, where both come from rounding noise alone.
_ROUGHNESS_PER_SIGMA = 4.6


@dataclass(frozen=True)
class Change:
    """The first-order change in each of a function's values over one step."""

    value: Tensor  # 0 where the function is not finite
    # Bounds the error of `value`. It is tiny for a smooth function, spans both one-sided slopes at a kink,
    # and is infinite where the function is not finite.
    roughness: Tensor

    def sigma(self, weights: Tensor) -> float:
        """Returns the standard deviation of `weights @ value`, if the errors are independent."""
        return float((weights * self.roughness).nan_to_num_(0.0).norm()) / _ROUGHNESS_PER_SIGMA


def change_per_step(change_at: Callable[[int], Tensor]) -> Change:
    """Differentiates f along a line. `change_at(k)` gives f(k steps) - f(0) as a new tensor, for k = ±1, ±2.

    The value is the fourth-order central difference. The roughness comes from the fourth difference, and from
    the third for a jump whose middle lies at 0, as that of `sign` does.
    """
    ahead, behind = change_at(1), change_at(-1)
    odd, even = ahead - behind, ahead.add_(behind)
    ahead, behind = change_at(2), change_at(-2)
    third = (ahead - behind).sub_(odd, alpha=2)
    fourth = ahead.add_(behind).sub_(even, alpha=4)
    value = odd.sub_(third, alpha=1 / 6).div_(2)
    roughness = torch.maximum(third.abs_().mul_(1.5), fourth.abs_(), out=third).div_(2)
    return Change(value.nan_to_num_(0.0, 0.0, 0.0), roughness.nan_to_num_(math.inf, math.inf))
