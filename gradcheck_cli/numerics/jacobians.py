"""The Jacobians at one point, each measured once, by the quickest path that agrees with plain calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.excerpt import Excerpt, as_stock_holds, decisive_rows
from gradcheck_cli.numerics.loop import Evaluator, Loop
from gradcheck_cli.numerics.noise import Noise, NoiseSource
from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.ops.tensors import largest, largest_gap
from gradcheck_cli.plans.cost import BLOCK_ENTRIES, Cost
from gradcheck_cli.rounding.formats import FLOAT64

Batcher = Callable[[VectorOp], Evaluator]

_SAMPLES = 8
_MOST_KEPT_ENTRIES = 2**24  # of central differences, over all steps


@dataclass(frozen=True)
class Path:
    """An evaluator, and how far its results lay from those of plain calls."""

    evaluator: Evaluator
    slack: float


def _spread_over(blocks: Sequence[Block], samples: int, device: torch.device) -> Tensor:
    """Returns about this many coordinates, evenly spaced within each block."""
    each = max(2, samples // len(blocks))
    picks = {b.start + k * (b.size - 1) // (each - 1) for b in blocks if b.size for k in range(each)}
    return torch.tensor(sorted(picks), dtype=torch.int64, device=device)


class Jacobians:
    """Matrices have one row for each input coordinate and one column for each output, as gradcheck's do."""

    def __init__(
        self,
        vector_op: VectorOp,
        forward: Sequence[Batcher] = (),
        backward: Sequence[Batcher] = (),
        samples: int = _SAMPLES,
    ) -> None:
        self._samples = samples
        self.vector_op = vector_op
        self.cost = Cost(len(vector_op.x), len(vector_op.y), vector_op.device.type == "cuda")
        self.plain = Loop(vector_op)
        self._forward_batchers = forward
        self._backward_batchers = backward
        self._central: dict[float, Tensor] = {}
        self._excerpts: dict[float, tuple[set[float], int, Excerpt]] = {}  # each with its rtols and steps
        self.repeated_analytic: Tensor | None = None  # a second whole one, which `repeat_gaps` leaves
        self._noises: dict[bool, Noise] = {}  # of the forward, by `short_steps`

    @property
    def is_whole(self) -> bool:
        return self.cost.method == "whole"

    def noise(self, *, short_steps: bool) -> Noise:
        """Returns the rounding noise of every output. That takes some two hundred calls, so it is kept."""
        if short_steps not in self._noises:
            self._noises[short_steps] = NoiseSource.forward(self.vector_op).measure(short_steps=short_steps)
        return self._noises[short_steps]

    def _choose(
        self, batchers: Sequence[Batcher], sample: Callable[[Evaluator], Tensor], *, exact: bool = False
    ) -> Path:
        """Returns the first way of batching whose sample agrees with plain calls, or else those."""
        if batchers:
            expected = sample(self.plain)
            rounding = 0.0 if exact else 2 * self.vector_op.format.typical_error * largest(expected)
            for batcher in batchers:
                with self.vector_op.ignoring_errors():  # most custom ops refuse batching
                    evaluator = batcher(self.vector_op)
                    if (slack := largest_gap(sample(evaluator), expected)) <= rounding:
                        return Path(evaluator, slack)
        return Path(self.plain, 0.0)

    @functools.cached_property
    def forward(self) -> Path:
        """The quickest way to call the forward at many shifted inputs."""
        vector_op = self.vector_op
        coordinates = _spread_over(vector_op.inputs, self._samples, vector_op.device)
        # Far enough that a replay which ignored the shift could not pass for rounding.
        shift = vector_op.format.shift_above_noise * vector_op.unit[coordinates]
        values = vector_op.x[coordinates] - shift * torch.where(vector_op.x[coordinates] > 0, 1, -1)
        # Differences magnify a batch's rounding, and a row that has passed by cannot be measured again. Only
        # float64's rounding is so small that this hardly ever leaves a trial open.
        exact = not self.is_whole and vector_op.format != FLOAT64
        return self._choose(self._forward_batchers, lambda way: way.shifted(coordinates, values), exact=exact)

    @functools.cached_property
    def backward(self) -> Path:
        """The quickest way to call the backward with many one-hot cotangents."""
        outputs = _spread_over(self.vector_op.outputs, self._samples, self.vector_op.device)
        return self._choose(self._backward_batchers, lambda way: way.rows(outputs))

    @property
    def batched(self) -> bool:
        return self.forward.evaluator is not self.plain and self.backward.evaluator is not self.plain

    def shifted(self, coordinates: Tensor, values: Tensor, *, plain: bool = False) -> Tensor:
        """Returns the outputs in row k with input element `coordinates[k]` set to `values[k]`."""
        if not plain and self.forward.evaluator is not self.plain:
            with self.vector_op.ignoring_errors():  # one rejected input fails a whole batch
                return self.forward.evaluator.shifted(coordinates, values)
        return self.plain.shifted(coordinates, values)

    def _analytic_columns(self) -> Iterator[tuple[slice, Tensor]]:
        outputs = torch.arange(self.cost.outputs, device=self.vector_op.device)
        at_once = max(1, self.cost.outputs if self.is_whole else BLOCK_ENTRIES // self.cost.inputs)
        for start in range(0, max(1, len(outputs)), at_once):
            columns = slice(start, start + at_once)
            yield columns, self.backward.evaluator.rows(outputs[columns]).T

    @functools.cached_property
    def analytic(self) -> Tensor:
        """The whole Jacobian, as the backward gives it."""
        matrix = self.vector_op.x.new_empty((self.cost.inputs, self.cost.outputs), dtype=self.vector_op.dtype)
        for columns, values in self._analytic_columns():
            # With a third axis torch takes its general copy, which is twice as quick as its transposing one.
            matrix[None, :, columns] = values[None]
        return matrix

    @functools.cached_property
    def repeat_gaps(self) -> Tensor:
        """Measures the analytic Jacobian again, as gradcheck's test of reentrancy does.

        Returns the largest difference for each input that has elements, and each output.
        """
        first, inputs = self.analytic, [block for block in self.vector_op.inputs if block.size]
        gaps = first.new_zeros((len(inputs), self.cost.outputs))
        for columns, again in self._analytic_columns():
            self.repeated_analytic = again if self.is_whole else None
            if not torch.equal(first[:, columns], again):
                difference = first[:, columns] - again
                gaps[:, columns] = torch.stack(
                    [as_stock_holds(difference[b.span], b).abs().amax(0) for b in inputs]
                )
        return gaps

    def measure_central(self, eps: float, coordinates: Tensor, *, plain: bool = False) -> Tensor:
        """Central differences in stock gradcheck's own arithmetic: rounded steps, and the nominal divisor."""
        x = self.vector_op.x[coordinates].to(self.vector_op.dtype)
        values = torch.stack([x - eps, x + eps], 1).flatten()
        pairs = self.shifted(coordinates.repeat_interleave(2), values, plain=plain)
        return (pairs[1::2] - pairs[0::2]).div_(2 * eps)

    def central(self, eps: float) -> Tensor:
        """Returns the whole Jacobian by central differences, and keeps it for other tolerances."""
        if eps not in self._central:
            if len(self._central) * len(self.vector_op.x) * len(self.vector_op.y) > _MOST_KEPT_ENTRIES:
                self._central.clear()
            everything = torch.arange(len(self.vector_op.x), device=self.vector_op.device)
            self._central[eps] = self.measure_central(eps, everything)
        return self._central[eps]

    def excerpt(self, eps: float, rtols: Collection[float] = (), stepped: int | None = None) -> Excerpt:
        """Returns whole Jacobians, or else the rows that decide trials with these rtols.

        `stepped` asks for another number of inputs than a trial steps.
        """
        if self.is_whole:
            return Excerpt(
                torch.arange(self.cost.inputs, device=self.vector_op.device), self.analytic, self.central(eps)
            )
        wanted, stepped = {0.0, *rtols}, min(stepped or self.cost.stepped, self.cost.inputs)
        known = self._excerpts.get(eps)
        if not (known and wanted <= known[0] and stepped <= known[1]):
            central = functools.partial(self.measure_central, eps)
            rows = decisive_rows(self.vector_op, self.analytic, central, wanted, stepped)
            self._excerpts[eps] = wanted, stepped, rows
        return self._excerpts[eps][2]

    @property
    def measured_steps(self) -> list[float]:
        return list(self._central)
