"""The tensors in an op's result, and which of its reference's each one stands for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.torch_internals import pytree


def tensors_by_path(result: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor in a result, in order, with its subscripts, such as "[0]['loss']"."""
    if isinstance(result, Tensor):
        yield path, result
        return
    if isinstance(result, tuple | list):
        parts = [(f"[{at}]", part) for at, part in enumerate(result)]
    elif isinstance(result, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in result.items()]
    elif dataclasses.is_dataclass(result):
        parts = [(f".{each.name}", getattr(result, each.name, None)) for each in dataclasses.fields(result)]
    else:
        leaves = [leaf for leaf in pytree().tree_leaves(result) if leaf is not result]
        parts = [(f"[{at}]", leaf) for at, leaf in enumerate(leaves)]
    for step, part in parts:
        yield from tensors_by_path(part, path + step)


def _as_keys(path: str) -> str:
    """Rewrites `.name` as `['name']`, so that a dataclass's field pairs with a dict's key."""
    return re.sub(r"\.(\w+)", r"['\1']", path)


def _is_positional(path: str) -> bool:
    return bool(re.fullmatch(r"(\[\d+\])*", path))


class OutputPairing:
    """Puts the reference's outputs in the op's order: by key where they share keys, and else by position."""

    def __init__(self) -> None:
        self.paths: list[str] = []  # of the op's outputs in its latest call
        self.lacking: list[int] = []  # the positions of those that the reference's latest call did not give
        self.surplus = 0  # outputs that only the reference gave

    @classmethod
    def by_position(cls, own: int, theirs: int) -> OutputPairing:
        """Returns the pairing of two functions that give flat tuples of these lengths."""
        pairing = cls()
        pairing.paths = [f"[{at}]" for at in range(own)]
        pairing.lacking, pairing.surplus = list(range(theirs, own)), max(0, theirs - own)
        return pairing

    def name(self, position: int) -> str:
        path = self.paths[position]
        if not _is_positional(path):
            return f"output {path}"
        return f"output {position}" if len(self.paths) > 1 else "output"

    def noting(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the op, made to note the paths of its outputs."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            self.paths = [path for path, _ in tensors_by_path(result)]
            return result

        return call

    def ordering(self, reference: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the reference with one tensor for each of the op's. One that it lacks is empty."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = reference(*args, **kwargs)
            theirs = {_as_keys(path): tensor for path, tensor in tensors_by_path(result)}
            if not (self.paths and theirs):
                return result
            keys = list(map(_as_keys, self.paths))
            shared = [key for key in keys if key in theirs]
            if all(map(_is_positional, shared)) and len(shared) < len(keys):
                theirs = {
                    keys[at] if at < len(keys) else f"surplus {at}": tensor
                    for at, tensor in enumerate(theirs.values())
                }
            self.lacking = [at for at, key in enumerate(keys) if key not in theirs]
            self.surplus = len(theirs.keys() - keys)
            return [theirs[key] if key in theirs else torch.empty(0) for key in keys]

        return call
