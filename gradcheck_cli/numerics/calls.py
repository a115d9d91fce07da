"""One forward and backward with dense cotangents, and the comparison of two such calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from gradcheck_cli.isolation.messages import Place, Spread, spoils_process
from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.numerics.vector_op import blocks_of
from gradcheck_cli.ops.tensors import copies_of, signed_like
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import coarsest, format_of
from gradcheck_cli.rounding.tolerances import MANY

Result = TypeVar("Result")


def attempt(experiment: Callable[[], Result]) -> Result | None:
    """Returns None if it raises. On inputs that we made up, that says nothing about the op."""
    try:
        return experiment()
    except Exception as error:
        if spoils_process(type(error).__name__, str(error)):
            raise
        return None


@dataclass(frozen=True)
class CallResults:
    outputs: list[Tensor]
    gradients: list[Tensor | None]  # for each checked input; None if it was frozen

    @property
    def results(self) -> list[Tensor | None]:
        return [*self.outputs, *self.gradients]


class CallRunner:
    """Makes whole calls of an op, each with the same dense cotangents unless it is given others."""

    def __init__(self, op: OpUnderTest, seed: int, *, keep_first: bool = False) -> None:
        """One forward shows the outputs' shapes. `keep_first` adds its backward, for `first_call`."""
        self.op, tensors = op, op.fresh_tensors()
        results = op.forward(tensors)
        self.kept = op.differentiable(results)
        self.cotangents = signed_like([results[index] for index in self.kept], seed)
        involved = [*self.cotangents, *(op.flat.tensors[index] for index in op.checked)]
        self.format = coarsest(*(format_of(str(tensor.dtype)) for tensor in involved))
        self.first_call = self._finish([results[at] for at in self.kept], tensors) if keep_first else None

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self.op.forward(tensors)
        return [results[index] for index in self.kept]

    def backward(
        self,
        outputs: Sequence[Tensor],
        tensors: Sequence[Tensor],
        cotangents: Sequence[Tensor] | None = None,
        *,
        again: bool = False,
    ) -> list[Tensor | None]:
        wanted = [index for index in self.op.checked if tensors[index].requires_grad]
        cotangents = copies_of(self.cotangents) if cotangents is None else cotangents
        gradients = self.op.backward(outputs, [tensors[index] for index in wanted], cotangents, again=again)
        # Copied, since an op may hand out a buffer that its next call overwrites.
        found = {index: gradient.detach().clone() for index, gradient in zip(wanted, gradients, strict=True)}
        return [found.get(index) for index in self.op.checked]

    def call(
        self, tensors: Sequence[Tensor] | None = None, cotangents: Sequence[Tensor] | None = None
    ) -> CallResults:
        """Makes one forward and backward. Given tensors and cotangents are not copied."""
        tensors = self.op.fresh_tensors() if tensors is None else tensors
        return self._finish(self.forward(tensors), tensors, cotangents)

    def _finish(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], cotangents: Sequence[Tensor] | None = None
    ) -> CallResults:
        values = [output.detach().clone() for output in outputs]
        return CallResults(values, self.backward(outputs, tensors, cotangents))

    def spreads(self, first: CallResults, second: CallResults) -> list[Spread | None]:
        """Returns one for each output and then each gradient; None where the two are equal."""
        found: list[Spread | None] = []
        for position, (a, b) in enumerate(zip(first.results, second.results, strict=True)):
            if a is None or b is None or not (apart := difference_between(a, b)).size:
                found.append(None)
                continue
            spread = Spread(apart.size, apart.magnitude, self.format, "forward")
            if (checked := position - len(first.outputs)) >= 0:
                slot = self.op.flat.slots[self.op.checked[checked]]
                spread = replace(
                    spread,
                    stage="backward",
                    place=Place(slot.name, slot.argument, blocks_of([a])[0].element(apart.entry)),
                )
            found.append(spread)
        return found


def worst(spreads: Iterable[Spread | None]) -> Spread | None:
    """Returns the largest. One in the forward explains those in the backward, unless they dwarf it."""
    found = [spread for spread in spreads if spread]
    return max(found, key=lambda s: s.beyond_noise * (MANY if s.stage == "forward" else 1), default=None)
