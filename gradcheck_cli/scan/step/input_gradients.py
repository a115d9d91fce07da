"""Follows where the gradients of a step's inputs go, since an attack wipes its backward on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage

from gradcheck_cli.scan.step.accumulation import BackwardCall
from gradcheck_cli.torch_internals.graph import is_plain


class InputGradients:
    """Knows, for a tensor's memory, the backward calls from whose inputs' gradients it was computed."""

    def __init__(self) -> None:
        self.are_read = False  # until then there is nothing to follow
        self._behind: WeakKeyDictionary[UntypedStorage, WeakSet[BackwardCall]] = WeakKeyDictionary()

    def behind(self, tensors: Iterable[Tensor]) -> set[BackwardCall]:
        return {made for storage in _storages(tensors) for made in self._behind.get(storage, ())}

    def mark(self, tensors: Iterable[Tensor], backwards: set[BackwardCall]) -> None:
        for storage in _storages(tensors) if backwards else ():
            self._behind.setdefault(storage, WeakSet()).update(backwards)

    def on_read(self, gradient: Tensor) -> None:
        for made in self.behind([gradient]):
            made.is_read = self.are_read = True

    def follow(self, name: str, given: list[Tensor], results: list[Tensor]) -> None:
        """Passes the marks on through a call. `results` includes what it wrote to."""
        if name == "zero_":
            for storage in _storages(results):
                self._behind.pop(storage, None)
        else:
            self.mark(results, self.behind(given))


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if is_plain(tensor)]
