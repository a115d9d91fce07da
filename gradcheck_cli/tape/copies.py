"""Keeps a tape's copies of tensors within a bound on memory."""

from __future__ import annotations

import functools
import os
from collections import Counter

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.torch_internals.graph import is_plain


class TapeFull(Exception):
    """The recording cannot go on, for this reason."""


@functools.cache
def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Copies:
    """Makes copies until they take this share of a device's memory, and then raises TapeFull."""

    def __init__(self, share: float) -> None:
        self._share, self._taken = share, Counter[torch.device]()

    def reserve(self, size: int, device: torch.device) -> None:
        self._taken[device] += size
        if self._taken[device] > (bound := self._share * memory_of(device)):
            raise TapeFull(f"its tensors outgrew the {bound / 2**30:.2g} GiB that a recording may take")

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a detached copy with the same strides."""
        tensor = tensor.detach()
        if not is_plain(tensor):
            return tensor
        is_dense = tensor.is_contiguous()
        self.reserve(tensor.nbytes if is_dense else tensor.untyped_storage().nbytes(), tensor.device)
        try:
            return tensor.clone() if is_dense else copy_of(tensor)
        except torch.cuda.OutOfMemoryError:
            raise TapeFull("the GPU had no room to record its tensors") from None
