"""Makes the arguments that a spec describes."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.patterns import drawn_sparse
from gradcheck_cli.results.model import Params
from gradcheck_cli.spec.formulas import Formula
from gradcheck_cli.spec.sources import Arguments, DtypeArgument
from gradcheck_cli.spec.tensors import TensorSpec
from gradcheck_cli.torch_internals import pytree


@dataclass(frozen=True)
class ArgumentMaker:
    """Draws from torch's global generator, on the CPU and in the widest dtype, and then casts.

    So one seed is the same point on every device and in every real dtype, up to rounding.
    """

    dtype: torch.dtype
    device: torch.device
    params: Params
    generator: torch.Generator | None = None  # in place of the global one, for strided tensors

    def arguments(self, described: Arguments) -> tuple[list[Any], dict[str, Any]]:
        return self.make(list(described.args)), self.make(described.kwargs)

    def make(self, described: Any) -> Any:
        """Returns the lists and dicts anew, with a value for each description in them."""
        return pytree().tree_map(self._value, described)

    def _value(self, described: Any) -> Any:
        if isinstance(described, TensorSpec):
            return self._tensor(described)
        if isinstance(described, Formula):
            return copy.deepcopy(described.evaluate(self.params))
        return getattr(torch, described.name) if isinstance(described, DtypeArgument) else described

    def _tensor(self, spec: TensorSpec) -> Tensor:
        dtype = getattr(torch, spec.dtype) if spec.dtype else self.dtype
        is_inexact = dtype.is_floating_point or dtype.is_complex
        widest = torch.promote_types(dtype, torch.float64 if is_inexact else torch.int64)
        entries = self._draw(spec, widest).to(widest)
        scale, offset = spec.scale_and_offset(self.params)
        if (scale, offset) != (1, 0):
            entries = entries * scale + offset
        if spec.layout != "strided":
            entries = drawn_sparse(entries, getattr(torch, spec.layout), *spec.sparsity(self.params))
        return entries.to(dtype).to(self.device).requires_grad_(spec.requires_grad)

    def _draw(self, spec: TensorSpec, dtype: torch.dtype) -> Tensor:
        """Returns the entries before they are scaled and offset."""
        shape = spec.sizes(self.params)
        low, high = spec.bounds(self.params)
        if spec.init == "randint":
            return torch.randint(int(low), int(high), shape, generator=self.generator, device="cpu")
        if spec.init == "randperm":
            order = torch.randperm(math.prod(shape), generator=self.generator, device="cpu")
            return order.reshape(shape).clone()
        entries = torch.zeros(shape, dtype=dtype, device="cpu")
        if spec.init == "normal":
            return entries.normal_(generator=self.generator)
        if spec.init == "uniform":
            return entries.uniform_(low, high, generator=self.generator)
        if spec.init is None:
            values = torch.tensor(spec.entries(self.params), dtype=dtype, device="cpu")
            return entries.copy_(values.reshape(shape) if values.dim() else values)
        return entries.fill_(1) if spec.init == "ones" else entries
