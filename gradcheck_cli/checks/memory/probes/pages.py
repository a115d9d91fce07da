"""Blocks of memory with unmapped addresses on both sides, on the host and on CUDA devices."""

from __future__ import annotations

import ctypes
import mmap
from dataclasses import dataclass
from typing import Any

import torch

from gradcheck_cli.build.nvrtc import install_bindings

# Wide, so that an access a whole row or plane astray still lands in the guard of its own tensor.
_LEAST_GUARD = 64 * 2**20
_PROT_NONE = 0


class CannotGuard(Exception):
    """No guard can be had. The message completes "not checked, because"."""


@dataclass(frozen=True)
class GuardedBlock:
    start: int
    size: int

    @property
    def reach(self) -> range:
        guard = max(_LEAST_GUARD, 2 * self.size)
        return range(self.start - guard, self.start + self.size + guard)


def _inside(reserved_at: int, size: int) -> GuardedBlock:
    return GuardedBlock(reserved_at - GuardedBlock(0, size).reach.start, size)


class HostPages:
    granule = 2**17  # every size is a multiple of this; pages that nothing touches cost nothing
    most_blocks = 16_000  # each is two of the 65,530 mappings that Linux allows a process

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
        self._libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        self._libc.mmap.restype = ctypes.c_ssize_t
        self._libc.mprotect.argtypes = [*span, ctypes.c_int]
        self._libc.munmap.argtypes = span

    def map(self, size: int) -> GuardedBlock:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        reserved_at = self._libc.mmap(None, len(GuardedBlock(0, size).reach), _PROT_NONE, flags, -1, 0)
        if reserved_at == -1:
            raise CannotGuard("the process ran out of address space")
        block = _inside(reserved_at, size)
        if self._libc.mprotect(block.start, size, mmap.PROT_READ | mmap.PROT_WRITE):
            self.unmap(block)
            raise CannotGuard("the process ran out of memory")
        return block

    def unmap(self, block: GuardedBlock) -> None:
        self._libc.munmap(block.reach.start, len(block.reach))

    def synchronize(self) -> None:
        """Waits until nothing that was started earlier can still touch a block, as is so on a CPU."""


class CudaPages:
    most_blocks = 1024  # each takes a granule of device memory, 2 MiB on current cards

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise CannotGuard("guards on a GPU are not available on ROCm")
        try:
            from cuda.bindings import driver
        except ImportError:
            raise CannotGuard(f"guards on a GPU need cuda-bindings ({install_bindings()})") from None
        self._driver = driver
        self._device = device
        self.synchronize()  # makes torch's context
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granule = int(self._call("cuMemGetAllocationGranularity", self._kind, least))

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            self.synchronize()  # if an earlier kernel's fault is the reason, this raises it
            raise CannotGuard(f"{name} failed with {status.name}")
        return results[0] if results else None

    def map(self, size: int) -> GuardedBlock:
        reserved_at = self._call("cuMemAddressReserve", len(GuardedBlock(0, size).reach), self.granule, 0, 0)
        block = _inside(int(reserved_at), size)
        memory = self._call("cuMemCreate", size, self._kind, 0)
        try:
            self._call("cuMemMap", block.start, size, 0, memory, 0)
        finally:
            self._call("cuMemRelease", memory)  # the mapping keeps it alive
        self._call("cuMemSetAccess", block.start, size, [self._access], 1)
        return block

    def unmap(self, block: GuardedBlock) -> None:
        self._call("cuMemUnmap", block.start, block.size)
        self._call("cuMemAddressFree", block.reach.start, len(block.reach))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)


def pages_for(device: torch.device) -> HostPages | CudaPages:
    if device.type == "cpu":
        return HostPages()
    if device.type == "cuda":
        return CudaPages(device)
    raise CannotGuard(f"there are no guards for {device.type} devices")
