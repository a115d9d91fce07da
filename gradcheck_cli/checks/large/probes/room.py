"""How much memory a call takes, and whether the device can spare it."""

from __future__ import annotations

import contextlib
import gc
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from gradcheck_cli.build.cache import cache_directory
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import intercepting_operators, pytree, run_operator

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
        free, total = torch.cuda.mem_get_info()
        return free, total
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _less_spared(free: int, total: int) -> int:
    return max(0, free - max(_LEAST_SPARED, int(_SPARED_SHARE * total)))


def can_ever_fit(device: torch.device, needed: int) -> bool:
    """Whether the device would have that many bytes to give if nobody else used it."""
    _, total = free_and_total(device)
    return needed <= _less_spared(total, total)


@contextlib.contextmanager
def room_for(worker: WorkerState, needed: int) -> Iterator[int]:
    """Waits for this worker's turn at a large call, and yields the bytes that it may take.

    One that fits in what others spare needs no turn. On a GPU torch is held to those bytes, in case the
    call needs more than was foreseen.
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
        if worker.device.type != "cuda":
            yield available
            return
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (torch.cuda.memory_reserved() + available) / total)
        )
        try:
            yield available
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        if needed > _LEAST_SPARED:
            gc.collect()
            torch.cuda.empty_cache()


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
