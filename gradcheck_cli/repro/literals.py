"""Values as Python source. Text goes through repr, so it can never become code."""

from __future__ import annotations

import keyword
import math
from dataclasses import dataclass
from typing import Any

from gradcheck_cli.checks.script import literal
from gradcheck_cli.results.model import Params
from gradcheck_cli.rounding.formats import widest_dtype
from gradcheck_cli.spec.formulas import Formula
from gradcheck_cli.spec.sources import Arguments, DtypeArgument
from gradcheck_cli.spec.tensors import INTEGER_RANGES, TensorSpec


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


@dataclass(frozen=True)
class Literals:
    """Writes the values of a spec as they are in one trial."""

    dtype: str
    device: str
    params: Params

    def of(self, value: Any) -> str:
        if isinstance(value, TensorSpec):
            return self._tensor(value)
        if isinstance(value, Formula):
            return self.of(value.evaluate(self.params))
        if isinstance(value, DtypeArgument):
            return f"torch.{value.name}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.of, value))}]"
        if isinstance(value, tuple):
            return f"({self.of(value[0])},)" if len(value) == 1 else f"({', '.join(map(self.of, value))})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.of(key)}: {self.of(item)}' for key, item in value.items())}}}"
        return literal(value)

    def call(self, arguments: Arguments) -> str:
        """Returns what stands between a call's parentheses."""
        keywords = [f"{name}={self.of(value)}" for name, value in arguments.kwargs.items()]
        if not all(map(is_name, arguments.kwargs)):
            keywords = [f"**{self.of(arguments.kwargs)}"]
        return ", ".join([*map(self.of, arguments.args), *keywords])

    def factory_call(self) -> str:
        given = f"torch.{self.dtype}", f"torch.device({self.device!r})", self.call(Arguments((), self.params))
        return f"factory({', '.join(filter(None, given))})"

    def cast(self, dtype: str | None) -> str:
        """Returns the call that moves a tensor or module to the trial's device, and to this dtype if any."""
        steps = [None if self.device == "cpu" else repr(self.device), dtype and f"torch.{dtype}"]
        return f".to({', '.join(filter(None, steps))})" if any(steps) else ""

    def _tensor(self, spec: TensorSpec) -> str:
        """Returns source that draws the same tensor as ops.inputs does."""
        dtype, params = spec.dtype or self.dtype, self.params
        widest = "int64" if dtype in INTEGER_RANGES else widest_dtype(dtype)
        shape, (low, high) = list(spec.sizes(params)), spec.bounds(params)
        typed = f"dtype=torch.{widest}"
        widened = "" if widest == "int64" else f".to(torch.{widest})"
        if spec.init is None:
            entries = spec.entries(params)
            made = f"torch.tensor({self.of(entries)}, {typed})"
            made += f".reshape({shape}).clone()" if isinstance(entries, list) else f".expand({shape}).clone()"
        elif spec.init == "randint":
            made = f"torch.randint({int(low)}, {int(high)}, {shape}){widened}"
        elif spec.init == "randperm":
            made = f"torch.randperm({math.prod(shape)}).reshape({shape}){widened}"
        elif spec.init == "uniform":
            made = f"torch.empty({shape}, {typed}).uniform_({self.of(low)}, {self.of(high)})"
        else:
            made = f"torch.{'randn' if spec.init == 'normal' else spec.init}({shape}, {typed})"
        scale, offset = spec.scale_and_offset(params)
        if (scale, offset) != (1, 0):
            made = f"({made} * {self.of(scale)} + {self.of(offset)})"
        if spec.layout != "strided":
            made = f"drawn_sparse({made}, torch.{spec.layout}, *{spec.sparsity(params)})"
        made += self.cast(None if dtype == widest else dtype)
        return f"{made}.requires_grad_()" if spec.requires_grad else made
