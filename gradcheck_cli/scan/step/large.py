"""Handles a large model's tensors without running a GPU out of memory or waiting for the host."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import NUMBERS_AT_ONCE
from gradcheck_cli.ops.tensors import as_real

# Of the training's peak. With temporaries and the workers' contexts, a scan stays under twice that.
_SHARE_OF_PEAK = 1.45
_LEAST_ROOM = 2**28  # bytes, which is less than CUDA's own context takes


@functools.cache
def _room_on(gpu: torch.device) -> float:
    """Returns the bytes that this process may hold on the GPU. The first call precedes the replays."""
    available = torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
    return min(max(_SHARE_OF_PEAK * torch.cuda.max_memory_allocated(gpu), _LEAST_ROOM), available / 2)


def stored(tensor: Tensor, device: torch.device | None = None, *, copy: bool = False) -> Tensor:
    """Returns the tensor on `device`, by default its own, or on the host if that GPU has no room left."""
    device = device or tensor.device
    added = tensor.numel() * tensor.element_size() if copy or tensor.device != device else 0
    fits = device.type == "cuda" and torch.cuda.memory_allocated(device) + added <= _room_on(device)
    return tensor.to(device if fits else "cpu", copy=copy)


def in_blocks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yields matching flat pieces of tensors of one size, on a GPU if any of them is."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), tensors[0].device)
    pieces = (as_real(tensor.detach()).reshape(-1).split(NUMBERS_AT_ONCE) for tensor in tensors)
    for blocks in zip(*pieces, strict=True):
        yield [block.to(device) for block in blocks]


def inner_products(first: Tensor, second: Tensor) -> list[float]:
    """Returns first·first, first·second and second·second, computed in float64."""
    wide = ((a.double(), b.double()) for a, b in in_blocks(first, second))
    return torch.stack([torch.stack([a @ a, a @ b, b @ b]) for a, b in wide]).sum(0).tolist()
