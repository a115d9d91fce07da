"""How much memory a call takes, and whether the device can spare it."""

from __future__ import annotations

import contextlib
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from gradcheck_cli.build.cache import cache_directory
from gradcheck_cli.checks.large.data import LeftOut
from gradcheck_cli.checks.large.judge import no_room
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import intercepting_operators, pytree, run_operator

Result = TypeVar("Result")

_SPARED_SHARE, _LEAST_SPARED = 0.1, 2**30  # of the device's memory, for whoever else uses it
_POLL_SECONDS, _POLLS = 0.25, 12  # a worker that has crashed takes a moment to give its memory back


class LargeAllocation(NamedTuple):
    elements: int
    itemsize: int
    change: int  # 1 as it is made, and -1 as it is freed


def allocations_of(call: Callable[[], object]) -> list[LargeAllocation]:
    """Returns what torch's operators allocate and free during the call, in order."""
    events: list[LargeAllocation] = []
    alive: set[int] = set()

    def freed(address: int, made: LargeAllocation) -> None:
        alive.discard(address)
        events.append(made._replace(change=-1))

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        result = run_operator(func, args, kwargs)
        for tensor in pytree().tree_leaves(result):
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if is_plain and id(storage := tensor.untyped_storage()) not in alive:
                alive.add(id(storage))
                events.append(LargeAllocation(storage.nbytes() // tensor.itemsize, tensor.itemsize, 1))
                weakref.finalize(storage, freed, id(storage), events[-1])
        return result

    with intercepting_operators(handle):
        call()
    return list(events)


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _less_spared(free: int, total: int) -> int:
    """Returns the bytes that a call may take."""
    return max(0, free - max(_LEAST_SPARED, int(_SPARED_SHARE * total)))


def within_room(
    worker: WorkerState, call: Callable[[], Result], needed: int, in_all: int
) -> Result | LeftOut:
    """Makes a call that needs that many bytes, if the device can spare them. The whole case needs `in_all`.

    Large calls take turns. On a GPU torch is held to the bytes that can be spared, in case the call needs
    more than was foreseen.
    """
    with contextlib.ExitStack() as stack:
        free, total = free_and_total(worker.device)
        if min(_LEAST_SPARED, _less_spared(free, total)) < needed <= _less_spared(total, total):
            stack.enter_context(_turn(worker))
            for _ in range(_POLLS):
                free, total = free_and_total(worker.device)
                if needed <= _less_spared(free, total):
                    break
                time.sleep(_POLL_SECONDS)
        available = _less_spared(free, total)
        reply: Result | LeftOut = no_room(in_all, available)
        if needed > available:
            return reply
        if worker.device.type == "cuda":
            share = (torch.cuda.memory_reserved() + available) / total
            torch.cuda.set_per_process_memory_fraction(min(1.0, share))
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            reply = call()
        if needed > _LEAST_SPARED:
            gc.collect()
            torch.cuda.empty_cache()
        return reply


@contextlib.contextmanager
def _turn(worker: WorkerState) -> Iterator[None]:
    """Keeps out the large calls of other workers and other runs, which would count on the same memory."""
    cache_directory().mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_directory() / f"large-{worker.device.type}{worker.device.index or 0}.lock")
    while not lock.is_locked:
        worker.pulse.enter("probe")  # waiting is no hang
        with contextlib.suppress(Timeout):
            lock.acquire(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
