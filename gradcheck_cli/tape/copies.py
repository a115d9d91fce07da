"""Keeps a tape's copies of tensors within a bound on memory."""

from __future__ import annotations

import functools
import os

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.torch_internals.graph import is_plain

SHARE_OF_MEMORY = 1 / 8


class TapeFull(Exception):
    """The recording cannot go on, for this reason."""


@functools.cache
def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Copies:
    def __init__(self) -> None:
        self._taken: dict[torch.device, int] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a detached copy with the same strides. Raises TapeFull if that passes the bound."""
        tensor = tensor.detach()
        if not is_plain(tensor):
            return tensor
        is_dense, device = tensor.is_contiguous(), tensor.device
        size = tensor.nbytes if is_dense else tensor.untyped_storage().nbytes()
        self._taken[device] = self._taken.get(device, 0) + size
        if self._taken[device] > (bound := SHARE_OF_MEMORY * memory_of(device)):
            raise TapeFull(f"its tensors outgrew the {bound / 2**30:.2g} GiB that a recording may take")
        try:
            return tensor.clone() if is_dense else copy_of(tensor)
        except torch.cuda.OutOfMemoryError:
            raise TapeFull("the GPU had no room to record its tensors") from None
