"""Runs every operator in a wider dtype than the script's, so that a short step stands clear of rounding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import mapped, tensors_in
from gradcheck_cli.torch_internals import (
    graph,
    intercepting_operators,
    is_overload,
    run_operator,
    running_node,
)
from gradcheck_cli.torch_internals.precision import full_float32

# A cast to 8 bits is part of the function, and stays.
_TO_FLOAT32 = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_WIDER: dict[torch.dtype | None, dict[torch.dtype, torch.dtype]] = {
    None: {},
    torch.float32: _TO_FLOAT32,
    torch.float64: dict.fromkeys((*_TO_FLOAT32, torch.float32), torch.float64)
    | {torch.complex64: torch.complex128},
}


class Widening:
    def __init__(self, dtype: torch.dtype | None) -> None:
        """With None, everything stays as the script had it."""
        self.dtype, self._wider = dtype, _WIDER[dtype]
        self._is_suspended = False
        self._left_alone: list[range] = []  # positions of the nodes whose forward was not widened

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._wider[tensor.dtype]) if tensor.dtype in self._wider else tensor

    @contextmanager
    def in_force(self) -> Iterator[None]:
        if self.dtype is None:
            yield
            return
        with full_float32(), hooks.uncompiled(), intercepting_operators(self._handle):
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a call that takes only its own dtypes. Its backward is left alone too."""
        first, self._is_suspended = graph.next_position(), True
        try:
            yield
        finally:
            self._is_suspended = False
            self._left_alone.append(range(first, graph.next_position()))

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs one operator on wider copies of its arguments. What it writes into keeps its dtype."""
        node = running_node() if self._left_alone else None
        is_left = node is not None and any(graph.position_of(node) in each for each in self._left_alone)
        if self._is_suspended or is_left or not is_overload(func) or func.is_view:
            return run_operator(func, args, kwargs)
        given = tensors_in((args, kwargs))
        if any(tensor.dtype in self._wider for tensor in given):
            writes = func.overloadpacket.__name__.endswith("_")
            written = tensors_in(args[:1] if writes else kwargs.get("out"))
            args, kwargs = mapped((args, kwargs), Tensor, lambda t: t if _is_among(t, written) else self(t))
        # Random numbers are drawn as the script drew them.
        if kwargs.get("dtype") in self._wider and torch.Tag.nondeterministic_seeded not in func.tags:
            kwargs = {**kwargs, "dtype": self._wider[kwargs["dtype"]]}
        return mapped(
            run_operator(func, args, kwargs), Tensor, lambda t: t if _is_among(t, given) else self(t)
        )


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)
