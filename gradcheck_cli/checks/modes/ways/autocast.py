"""Autocast as training uses it: the forward inside it, and the backward outside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcheck_cli.checks.modes.ways.base import ResultPair, Subject, Way
from gradcheck_cli.numerics.indexed_sums import SIXTEEN_BITS
from gradcheck_cli.ops.tensors import dtype_name
from gradcheck_cli.rounding.tolerances import GROSS_ERROR


def autocast_ways(subject: Subject) -> Iterator[Way]:
    inputs = [subject.tensors[index] for index in subject.checked]
    own = [tensor.dtype for tensor in inputs if tensor.dtype in SIXTEEN_BITS]
    # The CPU leaves exp and the like in float16, so an overflow there says nothing of a GPU.
    usual = SIXTEEN_BITS if inputs[0].is_cuda else [torch.bfloat16]
    first = subject.checked[0]
    for dtype in own[:1] or usual:
        when = f"the forward runs under autocast to {dtype_name(dtype)}"
        arguments = {"dtype": dtype_name(dtype)}
        yield Way("autocast", when, partial(_under_autocast, subject, dtype), arguments=arguments)
        if inputs[0].dtype == torch.float32 and first == 0 and not own:
            when += f", and {subject.names[first]} arrives in it as from an earlier layer"
            yield Way(
                "narrow input", when, partial(_under_autocast, subject, dtype, first), arguments=arguments
            )


def _under_autocast(subject: Subject, dtype: torch.dtype, narrowed: int | None = None) -> ResultPair:
    def call(*tensors: Tensor) -> Sequence[Tensor]:
        given = [tensor.to(dtype) if index == narrowed else tensor for index, tensor in enumerate(tensors)]
        with torch.autocast(tensors[subject.checked[0]].device.type, dtype):
            return subject.call(*given)

    tensors = list(subject.tensors)
    if narrowed is not None:  # eager mode gets the same rounded numbers
        tensors[narrowed] = tensors[narrowed].detach().to(dtype).float().requires_grad_()
    got = subject.run(subject.pinning(call), tensors, subject.cotangents)
    # An op makes its constants in its input's dtype, and no error bar covers their rounding.
    return subject.pair(got, tensors=tensors)._replace(
        narrow=dtype, least_error=0.0 if narrowed is None else GROSS_ERROR
    )


class AutocastWatch(TorchFunctionMode):
    """Notes the dtype of an autocast that is on at some time in its block."""

    dtype: torch.dtype | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.dtype = torch.get_autocast_dtype(device)
        return func(*args, **kwargs or {})
