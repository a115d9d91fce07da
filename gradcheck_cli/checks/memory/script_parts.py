"""Calls in which the op's tensors lie against unmapped pages, or start out poisoned."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradcheck_cli.checks.contract.script_parts import Layout, relaid, with_some_frozen
from gradcheck_cli.checks.script_parts import Case, Named, difference, forward, run
from gradcheck_cli.ops.cotangents import sliced, transposed
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.tensors import copy_of, is_inexact
from gradcheck_cli.torch_internals import (
    intercepting_operators,
    not_intercepting,
    pytree,
    run_kernel_intercepted,
    run_operator,
)

POISONS = (torch.nan, 1000.0, -1000.0)  # a running maximum or minimum ignores NaN, and one of the signs
NOISE_MARGIN = 100  # times what two clean calls differ by, so that a race is not taken for poison
LEAST_CHANGE = 1e-6  # relative; less may be rounding


def on_allocation(change: Callable[[Tensor, bool], Tensor]) -> Any:
    """Passes each tensor that torch allocates through `change`, with whether it is still unwritten."""

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        tensors = [leaf for leaf in pytree().tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.namespace != "aten" and tensors:  # a registered operator allocates inside its kernel
            return run_kernel_intercepted(handle, func, tensors, args, kwargs)
        result = run_operator(func, args, kwargs)
        if not isinstance(result, Tensor) or result.layout != torch.strided or not result.numel():
            return result
        if result.untyped_storage() in [t.untyped_storage() for t in tensors if t.layout == torch.strided]:
            return result
        return change(result, func.name().startswith(("aten::empty", "aten::new_empty")))

    return intercepting_operators(handle)


def _expanded(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:1].clone().as_strided(tensor.shape, [0] * tensor.dim())


def _call(case: Case, tensors: Named, layout: Layout, only: int | None, place: Layout = copy_of) -> Named:
    seed_generators(0)
    tensors = {name: place(tensor) for name, tensor in tensors.items()}
    kept = slice(None) if only is None else slice(only, only + 1)
    return run(Case(lambda given: forward(case, given)[kept], tensors), tensors, layout)


def ways_to_call(case: Case) -> Iterator[tuple[str, Callable[..., Named]]]:
    """Yields each way in which autograd may call an op: its description, and the call."""
    counts = [0]  # of outputs, noted as the calls are made, so that the op never runs unwatched

    def counting(tensors: Named) -> Any:
        outputs = case.call(tensors)
        counts.append(sum(output.requires_grad for output in outputs))
        return outputs

    def call(tensors: Named, layout: Layout, only: int | None) -> Callable[..., Named]:
        return functools.partial(_call, Case(counting, case.tensors), tensors, layout, only)

    tensors = case.copies()
    yield "in a plain call", call(tensors, torch.clone, None)
    yield "with a grad_output of stride 0, as .sum().backward() sends", call(tensors, _expanded, None)
    yield "with a transposed grad_output", call(tensors, transposed, None)
    yield "with a strided slice for grad_output", call(tensors, sliced, None)
    yield "with a grad_output of zeros", call(tensors, torch.zeros_like, None)
    for when, frozen in with_some_frozen(case):
        yield f"when {when}", call(frozen, torch.clone, None)
    for only in range(max(counts) if max(counts) > 1 else 0):
        yield f"with a grad_output for output {only} alone", call(tensors, torch.clone, only)
    for name, layout in itertools.product(tensors, (transposed, sliced)):
        yield f"with {name} {layout.__name__}", call(relaid(case, name, layout), torch.clone, None)


def in_every_way(case: Case, attempt: Callable[[Callable[..., Named]], str | None]) -> str | None:
    for position, (when, call) in enumerate(ways_to_call(case)):
        print(f"Calling the op {when}", flush=True)
        try:
            if seen := attempt(call):
                return f"{when}, {seen}"
        except Exception as error:
            if not position or "CUDA" in str(error):
                raise
            print(f"  It refuses: {error!r}")
    return None


class Guards:
    """Puts one end of each tensor against unmapped pages. Aligning may leave slack, which holds `filler`."""

    MARGIN = 2**26

    def __init__(self, side: str, alignment: int, filler: int) -> None:
        self.side, self.alignment, self.filler = side, alignment, filler
        self.slacks: list[tuple[mmap.mmap, int, int]] = []

    def place(self, tensor: Tensor, unwritten: bool = False) -> Tensor:
        storage = tensor.untyped_storage()
        if not (size := storage.nbytes()):
            return tensor
        span = size + -size % mmap.PAGESIZE
        pages = mmap.mmap(-1, span + 2 * self.MARGIN)
        base = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for guard in (base, base + self.MARGIN + span):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(self.MARGIN), 0)
        slack = -size % self.alignment
        start = self.MARGIN + (0 if self.side == "start" else span - size - slack)
        pages[start + size : start + size + slack] = bytes([self.filler]) * slack
        self.slacks.append((pages, start + size, slack))
        if not unwritten:
            ctypes.memmove(base + start, storage.data_ptr(), size)
        with not_intercepting():
            home = torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=size).untyped_storage()
            placed = torch.empty(0, dtype=tensor.dtype)
            placed.set_(home, tensor.storage_offset(), tensor.shape, tensor.stride())
        return placed.requires_grad_(tensor.requires_grad)

    def damaged(self) -> bool:
        return any(set(pages[at : at + count]) - {self.filler} for pages, at, count in self.slacks)


def strays(case: Case, alignment: int) -> str | None:
    resize = torch.UntypedStorage.resize_

    def resize_unless_guarded(storage: torch.UntypedStorage, size: int) -> Any:
        """A guarded storage cannot be freed, so it keeps its bytes until the op asks for them again."""
        return resize(storage, size) if storage.resizable() or size > storage.nbytes() else storage

    def guarded(call: Callable[..., Named], side: str, filler: int) -> tuple[Named, bool]:
        print(f"  with unmapped pages at the {side} of each tensor", flush=True)
        guards = Guards(side, alignment, filler)
        with (
            on_allocation(guards.place),
            mock.patch.object(torch.UntypedStorage, "resize_", resize_unless_guarded),
        ):
            return call(guards.place), guards.damaged()

    def attempt(call: Callable[..., Named]) -> str | None:
        guarded(call, "start", 0)
        (finite, damaged), (nans, damaged_too) = guarded(call, "end", 1), guarded(call, "end", 0xFF)
        size, name = difference(finite, nans)
        if damaged or damaged_too:
            return "the op writes to the bytes behind a tensor."
        return f"the {name} takes up NaN from the bytes behind a tensor." if size == torch.inf else None

    return in_every_way(case, attempt)


def reads_unwritten(case: Case) -> str | None:
    def poisoned(call: Callable[..., Named], poison: float) -> Named:
        def fill(tensor: Tensor, unwritten: bool) -> Tensor:
            return tensor.fill_(poison if is_inexact(tensor) else poison != 0) if unwritten else tensor

        with on_allocation(fill):
            return call()

    def attempt(call: Callable[..., Named]) -> str | None:
        clean = poisoned(call, 0)
        noise, _ = difference(clean, poisoned(call, 0))
        for poison in POISONS:
            try:
                size, name = difference(clean, poisoned(call, poison))
            except Exception as error:
                return f"the op raises {error!r} once unwritten memory holds {poison} and not 0."
            if size > max(NOISE_MARGIN * noise, LEAST_CHANGE):
                return f"the {name} changes when unwritten memory holds {poison} and not 0."
        return None

    return in_every_way(case, attempt)


def crashes(case: Case) -> str | None:
    """Only makes the calls, for the op to die in or for a sanitizer to watch."""

    def attempt(call: Callable[..., Named]) -> None:
        if any(result.is_cuda for result in call().values()):
            torch.cuda.synchronize()

    return in_every_way(case, attempt)


def left_to_the_sanitizer(case: Case) -> None:
    crashes(case)
    print("Every call returned, which proves nothing: only compute-sanitizer's own report counts.")
    sys.exit(3)
