"""Draws the large inputs of a GPU's op once for each seed, and ahead of need on idle cores.

A spec's inputs are drawn on the CPU and in float64, so that a seed is the same point everywhere. For millions
of numbers that takes far longer than a probe does.
"""

from __future__ import annotations

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.isolation.process import usable_cores
from gradcheck_cli.ops.inputs import ArgumentMaker
from gradcheck_cli.spec.sources import Arguments
from gradcheck_cli.spec.tensors import TensorSpec
from gradcheck_cli.torch_internals import pytree

Made = tuple[list[Any], dict[str, Any]]

_FEWEST_NUMBERS = 2**18  # which take some milliseconds to draw
_MOST_NUMBERS = 2**29  # in all the draws that are kept or under way


class InputsAhead:
    def __init__(self, described: Arguments) -> None:
        self._described = described
        leaves = pytree().tree_leaves((list(described.args), described.kwargs))
        self._tensors = [leaf for leaf in leaves if isinstance(leaf, TensorSpec)]
        self._cores = usable_cores()
        self._threads = ThreadPoolExecutor(self._cores)
        self._draws: dict[object, Future[tuple[Made, Tensor]]] = {}  # the last one used comes last

    def arguments(self, maker: ArgumentMaker, seed: int) -> Made:
        """Does what the maker would, just after torch's global generator has been given this seed."""
        is_strided = all(tensor.layout == "strided" for tensor in self._tensors)
        if (
            maker.device.type == "cpu"
            or not is_strided
            or not _FEWEST_NUMBERS <= self._count(maker) <= _MOST_NUMBERS
        ):
            return maker.arguments(self._described)
        return self.drawn(maker, seed)

    def _count(self, maker: ArgumentMaker) -> int:
        return sum(math.prod(tensor.sizes(maker.params)) for tensor in self._tensors)

    def drawn(self, maker: ArgumentMaker, seed: int) -> Made:
        """Returns a copy of the seed's draw, and starts those of the next seeds."""
        most_kept = _MOST_NUMBERS // self._count(maker)
        draw = self._draw(maker, seed)
        torch.empty(1, device=maker.device)  # the GPU's context is made meanwhile
        made, state = draw.result()
        for ahead in range(1, min(1 + most_kept // 2, self._cores)):
            self._draw(maker, seed + ahead)
        self._draws = dict(list(self._draws.items())[-most_kept:])
        torch.set_rng_state(state)

        def moved(tensor: Tensor) -> Tensor:
            return tensor.detach().to(maker.device, copy=True).requires_grad_(tensor.requires_grad)

        args, kwargs = pytree().tree_map_only(Tensor, moved, made)
        return args, kwargs

    def _draw(self, maker: ArgumentMaker, seed: int) -> Future[tuple[Made, Tensor]]:
        def draw() -> tuple[Made, Tensor]:
            generator = torch.Generator().manual_seed(seed)
            on_cpu = replace(maker, device=torch.device("cpu"), generator=generator)
            return on_cpu.arguments(self._described), generator.get_state()

        key = maker.dtype, repr(maker.params), seed
        self._draws[key] = self._draws.pop(key) if key in self._draws else self._threads.submit(draw)
        return self._draws[key]
