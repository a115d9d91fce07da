"""The Jacobians at one point, each measured once, by the quickest path that agrees with plain calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.loop import Evaluator, Loop
from gradcheck_cli.numerics.surface import Block, Surface
from gradcheck_cli.ops.tensors import gap, largest

Batcher = Callable[[Surface], Evaluator]

_SAMPLES = 8


@dataclass(frozen=True)
class Path:
    """An evaluator, and how far its results lay from those of plain calls."""

    evaluator: Evaluator
    slack: float


def _spread_over(blocks: Sequence[Block], samples: int, device: torch.device) -> Tensor:
    each = max(2, samples // len(blocks))
    picks = {b.start + k * (b.size - 1) // (each - 1) for b in blocks if b.size for k in range(each)}
    return torch.tensor(sorted(picks), dtype=torch.int64, device=device)


class Jacobians:
    """Matrices have one row for each input coordinate and one column for each output, as gradcheck's do."""

    def __init__(
        self,
        surface: Surface,
        forward: Sequence[Batcher] = (),
        backward: Sequence[Batcher] = (),
        samples: int = _SAMPLES,
    ) -> None:
        self._samples = samples
        self.surface = surface
        self.plain = Loop(surface)
        self._forward_batchers = forward
        self._backward_batchers = backward
        self._central: dict[float, Tensor] = {}

    def _choose(self, batchers: Sequence[Batcher], sample: Callable[[Evaluator], Tensor]) -> Path:
        if batchers:
            expected = sample(self.plain)
            rounding = min(self.surface.format.allowance, 32 * self.surface.format.eps) * largest(expected)
            for batcher in batchers:
                try:
                    evaluator = batcher(self.surface)
                    slack = float(gap(sample(evaluator), expected).max())
                except Exception as error:
                    self.surface.subject.carry_on_after(error)  # most custom ops refuse batching
                    continue
                if slack <= rounding:
                    return Path(evaluator, slack)
        return Path(self.plain, 0.0)

    @functools.cached_property
    def forward(self) -> Path:
        surface = self.surface
        coordinates = _spread_over(surface.inputs, self._samples, surface.device)
        # Far enough that a replay which ignored the shift could not pass for rounding.
        shift = min(0.25, surface.format.eps**0.25) * surface.unit[coordinates]
        values = surface.x[coordinates] - shift * torch.where(surface.x[coordinates] > 0, 1, -1)
        return self._choose(self._forward_batchers, lambda way: way.shifted(coordinates, values))

    @functools.cached_property
    def backward(self) -> Path:
        outputs = _spread_over(self.surface.outputs, self._samples, self.surface.device)
        return self._choose(self._backward_batchers, lambda way: way.rows(outputs))

    @property
    def batched(self) -> bool:
        return self.forward.evaluator is not self.plain and self.backward.evaluator is not self.plain

    def shifted(self, coordinates: Tensor, values: Tensor, *, plain: bool = False) -> Tensor:
        if not plain and self.forward.evaluator is not self.plain:
            try:
                return self.forward.evaluator.shifted(coordinates, values)
            except Exception as error:
                self.surface.subject.carry_on_after(error)  # one rejected input fails a whole batch
        return self.plain.shifted(coordinates, values)

    def _measure_analytic(self) -> Tensor:
        return self.backward.evaluator.rows(torch.arange(len(self.surface.y), device=self.surface.device)).T

    @functools.cached_property
    def analytic(self) -> Tensor:
        # With a third axis torch takes its general copy, which is twice as quick as its transposing one.
        return self._measure_analytic()[None].contiguous()[0]

    @functools.cached_property
    def second_analytic(self) -> Tensor:
        """The same again, as gradcheck's test of reentrancy needs."""
        return self._measure_analytic()

    @property
    def repeated_analytic(self) -> list[Tensor]:
        """The second measurement, if something has asked for it."""
        return [self.second_analytic] if "second_analytic" in vars(self) else []

    def measure_central(self, eps: float, coordinates: Tensor, *, plain: bool = False) -> Tensor:
        """Central differences in stock gradcheck's own arithmetic: rounded steps, and the nominal divisor."""
        x = self.surface.x[coordinates].to(self.surface.dtype)
        values = torch.stack([x - eps, x + eps], 1).flatten()
        pairs = self.shifted(coordinates.repeat_interleave(2), values, plain=plain)
        return (pairs[1::2] - pairs[0::2]).div_(2 * eps)

    def central(self, eps: float) -> Tensor:
        if eps not in self._central:
            if len(self._central) * len(self.surface.x) * len(self.surface.y) > 2**26:
                self._central.clear()
            everything = torch.arange(len(self.surface.x), device=self.surface.device)
            self._central[eps] = self.measure_central(eps, everything)
        return self._central[eps]

    @property
    def measured_steps(self) -> list[float]:
        return list(self._central)
