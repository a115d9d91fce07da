"""What our dispatch modes share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    """Torch hides every mode from its compiler, and imports it to do so. Most ops never need that second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        if "torch._dynamo" in sys.modules:
            kind: type = type(self)
            _hide_from_compiler(kind)
        return super().__enter__()


@functools.cache
def _hide_from_compiler(kind: Any) -> None:
    kind.__torch_dispatch__ = _disable_dynamo(kind.__torch_dispatch__)


@contextmanager
def lazy_bits_honoured() -> Iterator[None]:
    """A mode runs with these keys off, but kernels make conjugate, negated and zero tensors of their own."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ZeroTensor, False),
    ):
        yield
