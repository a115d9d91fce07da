"""A way to see the tensors that autograd's nodes save for their backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.torch_internals import graph, internal

_AUTOGRAD = "torch._C._autograd"
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "[{} {}] is at version {}; expected version {} instead."
)


def can_see_saved_hooks() -> bool:
    """Whether torch says which hooks for saved tensors are in force, as it does from 2.8."""
    return hasattr(internal(_AUTOGRAD), "_top_saved_tensors_default_hooks")


class SavedTensorHooks:
    """Hooks for all that this thread's nodes save. To the program it is as if there were none."""

    def __init__(self, on_save: Callable[[Tensor], Any], on_read: Callable[[Tensor, Any], Tensor]) -> None:
        """`on_read` also gets what `on_save` returned, and returns the tensor for the node."""
        self._on_save, self._on_read = on_save, on_read

    def install(self) -> graph.Undo:
        """Starts them. They give way to the compiler, and for good to torch.func, which refuses any."""

        def refusing(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.stop()
            return original(*args, **kwargs)

        self._start()
        undo = graph.surround_uncompiled(torch.autograd.graph, "disable_saved_tensors_hooks", refusing)
        return graph.together([undo, graph.around_compiled_calls(self.lifted), self.stop])

    def _start(self) -> None:
        if can_see_saved_hooks():
            internal(f"{_AUTOGRAD}:_push_saved_tensors_default_hooks")(self._pack, self._unpack)

    def stop(self) -> Any:
        """Takes them off, unless the program's own lie above them. Returns whether it did."""
        top = can_see_saved_hooks() and internal(f"{_AUTOGRAD}:_top_saved_tensors_default_hooks")(True)
        if is_in_force := top and top[0] == self._pack:
            internal(f"{_AUTOGRAD}:_pop_saved_tensors_default_hooks")()
        return is_in_force

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a Function's call. Under any hooks it would get other objects back than those that it saved."""
        was_in_force = self.stop()
        try:
            yield
        finally:
            if was_in_force:
                self._start()

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int, Any]:
        # An output that held its own node would never be freed.
        is_output = tensor.grad_fn and graph.position_of(tensor.grad_fn) + 1 >= graph.next_position()
        return tensor.detach() if is_output else tensor, graph.version_of(tensor), self._on_save(tensor)

    def _unpack(self, packed: tuple[Tensor, int, Any]) -> Tensor:
        tensor, expected, note = packed
        if (version := graph.version_of(tensor)) != expected:  # torch leaves this test to any hooks
            raise RuntimeError(_MODIFIED.format(tensor.type(), list(tensor.shape), version, expected))
        return self._on_read(tensor, note)


def is_safe_to_read(node: Any) -> bool:
    """Whether reading what the node saved runs no hook of the program's, and frees nothing."""
    if getattr(graph.function_of(node), "clear_saved_tensors_on_access", False):
        return False
    raw = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    each = [saved for entry in raw for saved in (entry if isinstance(entry, tuple) else (entry,))]
    hooks = (getattr(saved, "unpack_hook", NotImplemented) for saved in each)
    return all(hook is None or type(getattr(hook, "__self__", None)) is SavedTensorHooks for hook in hooks)


def saved_by(node: Any) -> dict[str, Any]:
    """Returns what one of torch's own nodes saved, by argument name. Raises if it has been freed."""
    names = (name for name in dir(node) if name.startswith("_saved_"))
    return {name.removeprefix("_saved_"): getattr(node, name) for name in names}


def fills_what_it_saves(node: Any) -> bool:
    """Whether its forward saves an empty tensor, and only then draws random numbers into it."""
    return str(node.name()).startswith("RreluWithNoise")


def watch_checkpoints(see: Callable[[Any, bool, Tensor], None]) -> graph.Undo:
    """Shows each tensor that a checkpoint would save, with that checkpoint and whether it is recomputed."""

    def watching(again: bool, original: Any, hooks: Any, frame: Any, *more: Any) -> None:
        original(hooks, frame, *more)
        pack = hooks.pack_hook

        def seeing(tensor: Tensor) -> Any:
            see(frame() if again else frame, again, tensor)
            return pack(tensor)

        vars(seeing).update(vars(pack))  # torch marks its own hooks
        hooks.pack_hook = seeing

    def undo_for(name: str, *, again: bool) -> graph.Undo:
        kind = internal(f"torch.utils.checkpoint:{name}")
        return graph.surround(kind, "__init__", functools.partial(watching, again))

    return graph.together(
        [undo_for("_checkpoint_hook", again=False), undo_for("_recomputation_hook", again=True)]
    )
