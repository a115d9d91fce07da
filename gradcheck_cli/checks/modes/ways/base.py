"""An op with its inputs, a way to call it, and the results that eager mode is to match."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.numerics.rerounding import shaken
from gradcheck_cli.numerics.rounding import Run
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import copies_of, is_inexact, signed_like
from gradcheck_cli.ops.under_test import pull_back

Call = Callable[..., Sequence[Tensor]]
OFF_TIES = 2**-6  # relative; it parts equal numbers even in bfloat16


class ResultPair(NamedTuple):
    """What a mode gave, and how eager mode gives the same: the outputs, and then derivatives."""

    got: list[Tensor]
    eager: Run
    tensors: Sequence[Tensor]
    cotangents: Sequence[Tensor]
    derivatives: list[tuple[str, int | None]]  # the name of each, and the input that it belongs to
    terms: float = 0.0  # the size of the terms that a derivative sums, where it is a single number
    narrow: torch.dtype | None = None  # the dtype that the mode may round to
    least_error: float = 0.0  # a smaller relative error is in the nature of this way


class ControlFailed(Exception):
    """A way fails without the op too, and so says nothing about it. The message is a clause on why."""


class Way(NamedTuple):
    """One way of calling the op in a mode, such as vmap over one input."""

    name: str
    circumstance: str  # completes "When ..."
    attempt: Callable[[], ResultPair | None]  # gives None if there is nothing to compare
    needs: tuple[str, ...] = ()  # the names of ways that must have worked
    arguments: dict[str, Any] | None = None  # plain values with which a script can make the same call


@dataclass(frozen=True)
class Subject:
    """The op with its inputs, in the form that every way takes."""

    function: Callable[[Any], Call]  # gives the op as tensors to tensors, with the user's function wrapped
    tensors: Sequence[Tensor]
    names: Sequence[str]
    seed: int
    order: int = 1
    in_place: bool = False  # it may write into its inputs
    pins: Callable[[], AbstractContextManager[object]] | None = None  # resets the generators that it uses
    enter: Callable[[str], None] = lambda stage: None  # told "eager", "forward" or "backward" before each

    @cached_property
    def checked(self) -> list[int]:
        return [index for index, tensor in enumerate(self.tensors) if tensor.requires_grad]

    @cached_property
    def results(self) -> Sequence[Tensor]:
        """Every tensor that the op returns in eager mode."""
        self.enter("eager")
        return self.pinning(self.function(lambda op: op))(*self.writable(copies_of(self.tensors)))

    @cached_property
    def kept(self) -> list[int]:
        """The positions of the outputs that count."""
        tracked = [at for at, result in enumerate(self.results) if result.requires_grad and self.order == 1]
        return tracked or [at for at, result in enumerate(self.results) if is_inexact(result)]

    @cached_property
    def cotangents(self) -> list[Tensor]:
        return signed_like([self.results[at] for at in self.kept], self.seed)

    @cached_property
    def call(self) -> Call:
        return self.wrapped(lambda op: op)

    def writable(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [tensor.clone() for tensor in tensors] if self.in_place else tensors

    def wrapped(self, wrap: Callable[[Any], Any]) -> Call:
        """Returns the function from the inputs to the outputs that count, with the user's own wrapped."""
        function, kept = self.function(wrap), self.kept

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = function(*self.writable(tensors))
            return tuple(results[at] for at in kept if at < len(results))

        return call

    def pinning(self, call: Call) -> Call:
        """Returns the call with the generators reset before it, and not before a recomputation."""

        def with_pins(*tensors: Tensor) -> Sequence[Tensor]:
            with (self.pins or nullcontext)():
                return call(*tensors)

        return with_pins

    def run(
        self,
        call: Call,
        tensors: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        *,
        eager: bool = False,
        pull: Callable[..., list[Tensor]] = pull_back,
    ) -> list[Tensor]:
        """Returns outputs and gradients, from fresh copies. Outputs of the wrong shapes come back alone."""
        if eager:  # copied by operators, so that a rounded run sees what derives from which input
            copies = zip(writable_copies([tensor.detach() for tensor in tensors]), tensors, strict=True)
            tensors = [copy.requires_grad_(tensor.requires_grad) for copy, tensor in copies]
        else:
            tensors = copies_of(tensors)
        self.enter("eager" if eager else "forward")
        outputs = call(*tensors)
        values = [output.detach().clone() for output in outputs]
        if [value.shape for value in values] != [u.shape for u in cotangents]:
            return values
        given = [u.to(value.dtype, copy=True) for u, value in zip(cotangents, values, strict=True)]
        self.enter("eager" if eager else "backward")
        gradients = pull(outputs, [tensors[index] for index in self.checked], given)
        return [*values, *(gradient.detach().clone() for gradient in gradients)]

    def pair(
        self,
        got: list[Tensor],
        plain: Call | None = None,
        tensors: Sequence[Tensor] | None = None,
        cotangents: Sequence[Tensor] | None = None,
    ) -> ResultPair:
        """Returns the pair for outputs and gradients: by default, those of the op on its own inputs."""
        return ResultPair(
            got,
            partial(self.run, plain or self.pinning(self.call), eager=True),
            tensors or self.tensors,
            cotangents or self.cotangents,
            [(f"the gradient of {self.names[index]}", index) for index in self.checked],
        )

    def at(self, tensors: Sequence[Tensor]) -> Subject:
        return replace(self, tensors=tensors)

    def off_ties(self) -> Subject:
        return self.at(shaken(self.tensors, OFF_TIES, self.seed + 1))

    def with_other_values(self, changes: Iterable[tuple[float, float]], seed: int) -> Subject | None:
        """Returns the op on the first changed inputs that it takes. Each change is a shake and a factor."""
        for shake, factor in changes:
            tensors = shaken(self.tensors, shake, seed, zeros=False)
            for tensor in tensors:
                if tensor.requires_grad and 0 not in tensor.stride():
                    tensor.detach().mul_(factor)
            if (other := self.at(tensors)).runs_finitely():
                return other
        return None

    def runs_finitely(self) -> bool:
        """Whether eager mode takes these inputs, and gives finite gradients."""
        try:
            results = self.run(self.pinning(self.call), self.tensors, self.cotangents, eager=True)
        except Exception:
            return False
        gradients = results[len(self.kept) :]
        return all(bool(g.isfinite().all()) for g in gradients) and not any(r.isnan().any() for r in results)


def with_replaced(
    tensors: Sequence[Tensor], positions: Iterable[int], others: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the tensors with `others` at these positions."""
    given = dict(zip(positions, others, strict=True))
    return [given.get(at, tensor) for at, tensor in enumerate(tensors)]
