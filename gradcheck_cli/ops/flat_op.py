"""An op with one set of inputs, flattened to tensors in and tensors out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from gradcheck_cli.isolation.messages import Place
from gradcheck_cli.ops.outputs import OutputPairing
from gradcheck_cli.ops.sparse import StandIns
from gradcheck_cli.results.model import Params

FlatFunction = Callable[..., tuple[Tensor, ...]]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Slot:
    """Where one tensor sits in the user's call."""

    name: str  # such as "flow", "batch['x']" or "linear.weight"
    argument: int | None  # position among all arguments; None for keywords and a module's own tensors

    @property
    def place(self) -> Place:
        return Place(self.name, self.argument)


@dataclass(frozen=True)
class FlatOp:
    """An op as a function from tensors to tensors, with one set of inputs."""

    call: FlatFunction  # takes a stand-in for each of `tensors`, and returns every tensor of the result
    tensors: tuple[Tensor, ...]  # leaves; those that require grad are checked
    slots: tuple[Slot, ...]
    reference: FlatFunction | None = None
    notes: tuple[str, ...] = ()
    through: Callable[[Wrapper], FlatFunction] | None = None  # gives `call` with the user's function wrapped
    stand_ins: StandIns | None = None
    pairing: OutputPairing | None = None  # of its outputs with the reference's

    def with_reference(self, through: Callable[[Wrapper], FlatFunction]) -> FlatOp:
        """Returns the op with a reference, which `through` flattens as the op's own `through` does the op."""
        assert self.through
        pairing = OutputPairing()
        call, reference = self.through(pairing.noting), through(pairing.ordering)
        return replace(self, call=call, reference=reference, pairing=pairing)

    def made_dense(self) -> FlatOp:
        """Returns the op with stand-ins for its sparse inputs and outputs."""
        stand_ins = StandIns(self.tensors)
        return replace(
            self,
            call=stand_ins.around(self.call),
            tensors=tuple(stand_ins.tensors),
            slots=tuple(replace(s, name=stand_ins.name(at, s.name)) for at, s in enumerate(self.slots)),
            reference=self.reference and stand_ins.around(self.reference),
            stand_ins=stand_ins,
        )


class OpFactory(Protocol):
    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        """Returns the op with its inputs. The same arguments give equal, freshly allocated tensors."""


class SetupError(Exception):
    """The op or its inputs are not what a check needs. The message says all; a traceback adds nothing."""
