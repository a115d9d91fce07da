"""Tells the ops that talk to other ranks, and so cannot be called alone."""

from __future__ import annotations

import re

import torch

from gradcheck_cli.ops.reach import Reach

_COLLECTIVE = re.compile(r"/torch/distributed/.*:(?!get_|is_|_)\w+$|^_?c10d|ProcessGroup")
_FOR_DTENSORS = re.compile(r"/torch/distributed/_?tensor/")


def may_communicate(reach: Reach) -> bool:
    """Whether an op on plain tensors leads to a collective.

    Fused kernels often have a branch for DTensors, which plain tensors can take only with a mesh at hand.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    has_mesh = any(kind.__name__ == "DeviceMesh" for kind in reach.kinds)
    return any(
        _COLLECTIVE.search(name) and (has_mesh or not _FOR_DTENSORS.search(name)) for name in reach.code
    )
