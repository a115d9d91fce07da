"""The description of one tensor, and what it comes to for one choice of params."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gradcheck_cli.results.model import Params
from gradcheck_cli.results.quoting import show
from gradcheck_cli.spec.formulas import Formula, is_number

INTEGER_RANGES = {
    "bool": range(2),
    "uint8": range(2**8),
    **{f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
}
BLOCK_LAYOUTS = ("sparse_bsr", "sparse_bsc")
_USUAL_DENSITY = 0.5


@dataclass(frozen=True)
class TensorSpec:
    """`offset + scale * draw`. A number may be a Formula; methods raise ValueError if it does not fit."""

    shape: tuple[int | Formula, ...] | None  # None: that of `values`
    init: str | None  # None: `values` holds the entries
    dtype: str | None = None  # None: the trial's
    low: float | Formula = 0
    high: float | Formula = 1
    scale: float | Formula = 1
    offset: float | Formula = 0
    values: Any = None  # a number or nested lists of them
    requires_grad: bool = True
    layout: str = "strided"
    density: float | Formula | None = None
    blocksize: tuple[int | Formula, ...] = (2,)  # one size stands for both

    def sizes(self, params: Params) -> tuple[int, ...]:
        given = self._entries_shape(params)
        if self.shape is None:
            return given
        sizes: list[int] = []
        for dimension in self.shape:
            value = _resolve(dimension, params)
            for size in value if isinstance(value, list) else [value]:
                if not is_number(size) or size < 0 or size % 1 != 0:
                    raise ValueError(f"a size must be a whole number, 0 or more, not {show(size)}")
                sizes.append(int(size))
        if given and math.prod(given) != math.prod(sizes):
            raise ValueError(f"{math.prod(given)} values do not fill the shape {sizes}")
        return tuple(sizes)

    def bounds(self, params: Params) -> tuple[float, float]:
        low, high = self._number("low", params), self._number("high", params)
        if low >= high:
            raise ValueError(f"low ({low}) must be below high ({high})")
        if self.init == "randint":
            self._require_whole(low, high - 1)
        return low, high

    def scale_and_offset(self, params: Params) -> tuple[float, float]:
        return self._number("scale", params), self._number("offset", params)

    def sparsity(self, params: Params) -> tuple[float | None, tuple[int, ...]]:
        """Returns the share to store, or None for the values that are not zero, and the size of a block."""
        shape, block = self.sizes(params), tuple[int, ...]()
        if self.layout not in ("strided", "sparse_coo") and len(shape) < 2:
            raise ValueError(f"{self.layout} needs rows and columns, not the shape {list(shape)}")
        if self.layout in BLOCK_LAYOUTS:
            block = replace(self, shape=self.blocksize, values=None).sizes(params)
            block *= 2 if len(block) == 1 else 1
            if len(block) != 2 or 0 in block or shape[-2] % block[0] or shape[-1] % block[1]:
                raise ValueError(f"the blocksize {list(block)} does not tile the shape {list(shape)}")
        if self.density is None:
            return None if self._entries_shape(params) else _USUAL_DENSITY, block
        if not 0 < (density := self._number("density", params)) <= 1:
            raise ValueError(f"density must be above 0 and at most 1, not {show(density)}")
        return density, block

    def entries(self, params: Params) -> Any:
        return _resolve(self.values, params)

    def _number(self, key: str, params: Params) -> float:
        value: float = _resolve(getattr(self, key), params)
        if not is_number(value):
            raise ValueError(f"{key} must be a number, not {show(value)}")
        return value

    def _require_whole(self, *numbers: float) -> None:
        allowed = INTEGER_RANGES.get(self.dtype or "", INTEGER_RANGES["int64"])
        for number in numbers:
            if number % 1 != 0 or int(number) not in allowed:
                raise ValueError(f"{show(number)} is not a whole number that {self.dtype or 'int64'} holds")

    def _entries_shape(self, params: Params) -> tuple[int, ...]:
        shape = []
        level = [] if self.values is None else [self.entries(params)]
        while level and all(isinstance(row, list) for row in level):
            if len({len(row) for row in level}) > 1:
                raise ValueError("the rows of values differ in length")
            shape.append(len(level[0]))
            level = [entry for row in level for entry in row]
        for entry in level:
            if not isinstance(entry, int | float):
                raise ValueError(f"values must be numbers in rows of equal length, not {show(entry)}")
        if self.dtype in INTEGER_RANGES:
            self._require_whole(*level)
        return tuple(shape)


def _resolve(value: Any, params: Params) -> Any:
    if isinstance(value, list):
        return [_resolve(entry, params) for entry in value]
    return value.evaluate(params) if isinstance(value, Formula) else value
