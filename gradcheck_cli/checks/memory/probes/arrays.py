"""Poisons what numpy.empty returns, for ops that compute in numpy. Arrays get no guards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from gradcheck_cli.checks.memory.probes.allocations import Allocations
from gradcheck_cli.torch_internals import not_intercepting

_TORCH_HAS = "?bBhilqefdFD"  # numpy's type codes


def _poisoning(allocations: Allocations, allocate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(allocate)
    def poisoned(*args: Any, **kwargs: Any) -> Any:
        array = allocate(*args, **kwargs)
        if type(array) is np.ndarray and array.dtype.char in _TORCH_HAS and array.dtype.isnative:
            with not_intercepting():
                allocations.poison_in_place(torch.from_numpy(array), f"numpy.{allocate.__name__}")
        return array

    return poisoned


@contextmanager
def numpy_poisoned(allocations: Allocations) -> Iterator[None]:
    with mock.patch.multiple(
        np, empty=_poisoning(allocations, np.empty), empty_like=_poisoning(allocations, np.empty_like)
    ):
        yield
