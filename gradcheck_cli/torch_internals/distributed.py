"""What a scan needs of torch's private side to follow a step across ranks."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from gradcheck_cli.torch_internals import internal, private
from gradcheck_cli.torch_internals.graph import Undo, surround, surround_uncompiled, together

IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast", "reduce")
_C10D = "torch.distributed.distributed_c10d"
_SECONDS_TO_FREE = 0.5
_messages = [0]  # between two ranks, which a group does not count


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def communications() -> int:
    """Returns a number that grows whenever this process talks to other ranks."""
    if not is_distributed():
        return 0
    total = _messages[0]
    for group in internal(f"{_C10D}:_world").pg_map:
        with suppress(RuntimeError):  # its backend keeps no count
            total += private(group, "_get_sequence_number_for_group")()
    return total


def watch_groups(before_the_end: Callable[[], None]) -> Undo:
    """Counts messages, and calls `before_the_end` while the last of the groups still works."""

    def counting(original: Any, *args: Any, **kwargs: Any) -> Any:
        _messages[0] += 1
        return original(*args, **kwargs)

    def destroying(original: Any, group: Any = None) -> Any:
        if group is None or group is dist.group.WORLD:
            before_the_end()
        return original(group)

    def shown_to_modes(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function((tensor,)):
            return handle_torch_function(original, (tensor,), tensor, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    if not dist.is_available():
        return together([])
    undos = [surround(dist.ProcessGroup, name, counting) for name in ("send", "recv")]
    if not hasattr(internal(_C10D), "handle_torch_function"):  # as in torch 2.4, where no tape would see them
        undos += [surround_uncompiled(dist, name, shown_to_modes) for name in IN_PLACE_COLLECTIVES]
    return together([*undos, surround(dist, "destroy_process_group", destroying)])


def let_workers_finish() -> None:
    """Gloo's threads need the GIL to free their last tensors, and a group's end may hold on to it."""
    time.sleep(_SECONDS_TO_FREE)


def shared_store() -> Any:
    return internal(f"{_C10D}:_get_default_store")()


def is_collective(function: Any) -> bool:
    return getattr(function, "__module__", None) == _C10D


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """Returns this rank's numbers, as a dense tensor."""
    tensor = private(tensor, "_local_tensor") if is_sharded(tensor) else tensor
    return tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """Returns all ranks' numbers as one dense tensor. For a DTensor, all ranks must ask together."""
    tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    tensor = tensor.wait() if hasattr(tensor, "trigger_wait") else tensor
    dense: Tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return dense


def sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """Undoes `whole`."""
    if not is_sharded(like):
        return tensor
    sharded: Tensor = sys.modules[type(like).__module__].distribute_tensor(
        tensor, like.device_mesh, like.placements
    )
    return sharded


def has_fsdp() -> bool:
    """Whether a module may have been sharded, so that its parameters are gathered for each forward."""
    if not is_distributed() or "torch.distributed._composable_state" not in sys.modules:
        return False
    return bool(internal("torch.distributed._composable_state:_module_state_mapping"))


def gathered_twins() -> dict[int, Tensor]:
    """Returns what `fully_shard` gives the forward in place of each sharded parameter, by that one's id."""
    kept = (found for found in gc.get_objects() if type(found).__name__ == "FSDPParam")
    return {id(p.sharded_param): vars(p)["_unsharded_param"] for p in kept if "_unsharded_param" in vars(p)}
