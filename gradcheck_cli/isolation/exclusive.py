"""GPUs in exclusive-process mode, which only one process at a time can open."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from gradcheck_cli.isolation.messages import Failure, Reply, Request
from gradcheck_cli.isolation.op_workers import OpWorkers, VacateGpu

# From the driver's cuda.h.
_COMPUTE_MODE = 20
_EXCLUSIVE_PROCESS = 3


def exclusive_gpus(count: int) -> frozenset[int]:
    """Asks the driver, which numbers devices as torch does. Starts CUDA in this process, but no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return frozenset()

    def is_exclusive(index: int) -> bool:
        device, mode = ctypes.c_int(), ctypes.c_int()
        return not (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
            or mode.value != _EXCLUSIVE_PROCESS
        )

    return frozenset(filter(is_exclusive, range(count)))


class ExclusiveGpu:
    """Whose turn it is on one such GPU."""

    def __init__(self) -> None:
        # A thread that holds it may start a second set of workers, as to compare a call with its copy.
        self.turn = threading.RLock()
        self.holder: OpWorkers | None = None


class ExclusiveGpuWorkers(OpWorkers):
    """Has one worker at most, and ends whichever holds the GPU before it starts the next."""

    _waits_for_exits = True

    def __init__(self, gpu: ExclusiveGpu, *args: Any) -> None:
        super().__init__(*args)
        self._gpu = gpu

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        with self._gpu.turn:
            holder = self._gpu.holder
            if holder and (holder is not self or fresh or isinstance(request, VacateGpu)):
                holder.close()
            self._gpu.holder = self
            return super().ask(request, fresh=fresh)

    def close(self) -> None:
        with self._gpu.turn:
            super().close()
