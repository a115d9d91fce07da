"""Values from a spec as Python source. Text goes through repr, so it can never become code."""

from __future__ import annotations

import math
from typing import Any

from gradcheck_cli.results.model import Params
from gradcheck_cli.results.phrases import python_number
from gradcheck_cli.rounding.formats import widest_dtype
from gradcheck_cli.spec.formulas import Formula
from gradcheck_cli.spec.sources import DtypeArgument
from gradcheck_cli.spec.tensors import INTEGER_RANGES, TensorSpec


def literal(value: Any, dtype: str = "", params: Params | None = None) -> str:
    """Returns source for a value. `dtype` and `params` are the trial's, for its tensors and formulas."""
    if isinstance(value, TensorSpec):
        return _tensor(value, value.dtype or dtype, params or {})
    if isinstance(value, Formula):
        return literal(value.evaluate(params or {}))
    if isinstance(value, DtypeArgument):
        return f"torch.{value.name}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, dtype, params) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        pairs = (f"{literal(key)}: {literal(item, dtype, params)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    return python_number(value) if isinstance(value, float) else repr(value)


def _tensor(spec: TensorSpec, dtype: str, params: Params) -> str:
    """Returns source that draws the same tensor as ops.inputs does."""
    widest = "int64" if dtype in INTEGER_RANGES else widest_dtype(dtype)
    shape, (low, high) = list(spec.sizes(params)), spec.bounds(params)
    typed = f"dtype=torch.{widest}"
    if spec.init is None:
        entries = spec.entries(params)
        made = f"torch.tensor({literal(entries)}, {typed})"
        made += f".reshape({shape}).clone()" if isinstance(entries, list) else f".expand({shape}).clone()"
    elif spec.init == "randint":
        made = f"torch.randint({int(low)}, {int(high)}, {shape}).to(torch.{widest})"
    elif spec.init == "randperm":
        made = f"torch.randperm({math.prod(shape)}).reshape({shape}).to(torch.{widest})"
    elif spec.init == "uniform":
        made = f"torch.empty({shape}, {typed}).uniform_({literal(low)}, {literal(high)})"
    else:
        made = f"torch.{'randn' if spec.init == 'normal' else spec.init}({shape}, {typed})"
    scale, offset = spec.scale_and_offset(params)
    if (scale, offset) != (1, 0):
        made = f"({made} * {literal(scale)} + {literal(offset)})"
    if spec.layout != "strided":
        made = f"drawn_sparse({made}, torch.{spec.layout}, *{spec.sparsity(params)})"
    cast = f"torch.{spec.dtype}" if spec.dtype else "DTYPE"
    return f"{made}.to(DEVICE, {cast})" + ".requires_grad_()" * spec.requires_grad
