"""What torch keeps private about the state of autograd."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest import mock

import torch

from gradcheck_cli.torch_internals import internal


def is_inside_function() -> bool:
    """Whether an autograd.Function's forward is running. That turns forward mode off, as inference does."""
    return not internal("torch._C:_is_fwd_grad_enabled")() and not torch.is_inference_mode_enabled()


def as_outside_functions() -> AbstractContextManager[None]:
    """Returns a context in which `is_inside_function` ignores the Functions that are already running."""
    context: AbstractContextManager[None] = internal("torch.autograd.forward_ad:_set_fwd_grad_enabled")(True)
    return context


def after_this_backward(callback: Callable[[], None]) -> None:
    """Runs the callback when the backward pass that is under way has ended."""
    internal("torch.autograd:Variable._execution_engine").queue_callback(callback)


def allowing_reentrant_checkpoints() -> AbstractContextManager[object]:
    """Lets checkpoints run in a backward() that is nested in autograd.grad, whose ban they would inherit."""
    internal("torch.autograd:_is_checkpoint_valid")
    return mock.patch.object(torch.autograd, "_is_checkpoint_valid", lambda: True)


def is_built_in(node: object) -> bool:
    """Whether torch itself gives this node's backward. CopySlices may wrap anyone's, so it does not count."""
    name = type(node).__name__
    return name != "CopySlices" and getattr(internal("torch._C:_functions"), name, None) is type(node)
