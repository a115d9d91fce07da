"""The other ranks, while they replay a step together. Every method must be called by all of them."""

from __future__ import annotations

import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradcheck_cli.torch_internals import distributed

_SECONDS_TO_ARRIVE = 30.0
_KEY = "gradcheck-doctor/arrived"

Item = TypeVar("Item")


class Peers:
    def __init__(self, *, alone: bool = False) -> None:
        self.count = dist.get_world_size() if distributed.is_distributed() and not alone else 1
        self.rank = dist.get_rank() if self.count > 1 else 0

    def have_arrived(self) -> bool:
        """Waits for them all without a collective, which one that is still in the script would take amiss."""
        if self.count == 1:
            return True
        store, deadline = distributed.shared_store(), time.monotonic() + _SECONDS_TO_ARRIVE
        store.add(_KEY, 1)
        while store.add(_KEY, 0) < self.count and time.monotonic() < deadline:
            time.sleep(0.02)
        verdict = "yes" if store.add(_KEY, 0) >= self.count else "no"
        return bool(store.compare_set(f"{_KEY}/verdict", "", verdict) == b"yes")

    def each(self, item: Item) -> list[Item]:
        if self.count == 1:
            return [item]
        items: list[Any] = [None] * self.count
        dist.all_gather_object(items, item)
        return items

    def any(self, holds: object) -> bool:
        return any(self.each(bool(holds)))

    def mean(self, tensor: Tensor, ranks: list[int], device: torch.device) -> Tensor:
        """Returns the mean of these ranks' tensors, which have one shape on all."""
        own = tensor.to(device, torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        tensors = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(tensors, own)
        return (sum((tensors[rank] for rank in ranks[1:]), tensors[ranks[0]]) / len(ranks)).cpu()
