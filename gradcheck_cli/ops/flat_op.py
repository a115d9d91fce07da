"""An op with one set of inputs, flattened to tensors in and tensors out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from gradcheck_cli.messages import Place
from gradcheck_cli.model import Params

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
    call: FlatFunction  # takes a stand-in for each of `tensors`, and returns every tensor of the result
    tensors: tuple[Tensor, ...]  # leaves; those that require grad are checked
    slots: tuple[Slot, ...]
    reference: FlatFunction | None = None
    notes: tuple[str, ...] = ()
    through: Callable[[Wrapper], FlatFunction] | None = None  # gives `call` with the user's function wrapped


class OpFactory(Protocol):
    def __call__(self, dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        """Returns the op with its inputs. The same arguments give equal, freshly allocated tensors."""
