"""Lends guarded blocks as storages, and takes each back when its storage dies."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque

import torch
from torch import UntypedStorage

from gradcheck_cli.checks.memory.data import ALIGNMENTS, Side
from gradcheck_cli.checks.memory.probes.pages import CannotGuard, GuardedBlock, pages_for
from gradcheck_cli.torch_internals import storage_at

_KEPT_IDLE = 128
_MARGIN_DIVISOR = 4  # an unguarded storage gets this part of its size on each side, to absorb stray accesses


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Arena:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pages = pages_for(device)
        self._lent: dict[int, GuardedBlock] = {}  # by the address of the storage
        self._returned: deque[int] = deque()  # a storage can die at any moment, on any thread
        self._idle: defaultdict[int, deque[GuardedBlock]] = defaultdict(deque)

    def __len__(self) -> int:
        return len(self._lent) - len(self._returned)

    def block_of(self, storage: UntypedStorage) -> GuardedBlock | None:
        return self._lent.get(storage.data_ptr())

    def lend(self, nbytes: int, side: Side, alignment: int, *, guarded: bool) -> UntypedStorage:
        """Returns a storage against a guard. Without `guarded` it lies away from both, as misaligned."""
        margin = _round_up(max(self._pages.granule, nbytes) // _MARGIN_DIVISOR, ALIGNMENTS[-1])
        extent = _round_up(nbytes, alignment)
        block = self._take(_round_up(extent + 2 * margin, self._pages.granule))
        inset = 0 if guarded else margin
        address = block.start + (inset if side == "start" else block.size - extent - inset)
        storage = storage_at(address, self.device, nbytes)
        self._lent[address] = block
        weakref.finalize(storage, self._returned.append, address)
        return storage

    def _take(self, size: int) -> GuardedBlock:
        self._reclaim()
        if self._idle[size]:
            return self._idle[size].popleft()
        if len(self._lent) >= self._pages.most_blocks:
            raise CannotGuard(f"the op holds more than {self._pages.most_blocks} tensors at once")
        if size > self._pages.granule:
            self.trim()  # or every size that the op ever used would stay mapped
        return self._pages.map(size)

    def _reclaim(self) -> None:
        """Makes the blocks of dead storages idle, once no kernel can still touch them."""
        count = len(self._returned)
        if count:
            self._pages.synchronize()
        for _ in range(count):
            block = self._lent.pop(self._returned.popleft())
            self._idle[block.size].append(block)

    def trim(self) -> None:
        """Unmaps the idle blocks, but for a few of the smallest size."""
        self._reclaim()
        for size, blocks in self._idle.items():
            while len(blocks) > (_KEPT_IDLE if size == self._pages.granule else 0):
                self._pages.unmap(blocks.pop())
