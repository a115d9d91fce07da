"""Holds a mode's results to the error bars of eager mode, which come from rounding its steps anew."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.modes.data import ModeDisagreement, TryMode
from gradcheck_cli.checks.modes.ways.base import ResultPair
from gradcheck_cli.numerics.error_bars import ROUGH_RUNS, Bar, ErrorBars
from gradcheck_cli.numerics.rounding import Grid, RoundedRun, as_numbers
from gradcheck_cli.ops.tensors import dtype_name, gap, largest
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import FLOAT32, coarsest, format_of
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, allowed_error, breach_limit

_ROUNDED_RUNS = 8
_HEADROOM = 4  # an intermediate may be this much larger than the results, and overflow where they do not


@dataclass(frozen=True)
class ExaminedDifference:
    """What is left of a difference from eager mode once rounding is allowed for."""

    disagreement: ModeDisagreement | None
    sure: bool = False  # no kink lies within rounding of these inputs, so no others need be tried
    excused: tuple[str, float] | None = None  # a result that rounding moves grossly, and by what share


class ModeComparison:
    def __init__(self, op: OpUnderTest, request: TryMode, pair: ResultPair) -> None:
        """Runs eager mode, and raises what it raises."""
        self.op, self.pair = op, pair
        self.eager = pair.eager(pair.tensors, pair.cotangents)
        self.outputs = len(self.eager) - len(pair.derivatives)
        own = coarsest(request.rounding, *(format_of(str(u.dtype)) for u in pair.cotangents))
        rounding = coarsest(own, format_of(str(pair.narrow))) if pair.narrow else own
        # Each of the two may be off by what is allowed.
        limit = max(2 * allowed_error(rounding, request.max_error), pair.least_error)
        if rounding == FLOAT32 and self.eager[0].is_cuda:  # another algorithm may use TF32
            limit = max(limit, breach_limit(rounding, request.max_error))
        self.bars = ErrorBars(self._rerun, pair.tensors, pair.cotangents, rounding, limit, request.point.seed)

    def _rerun(
        self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor], grid: Grid | None
    ) -> list[Tensor]:
        """Runs eager mode in the op's own dtypes, since its kernels may take no others."""
        given = [u.to(like.dtype) for u, like in zip(cotangents, self.pair.cotangents, strict=True)]
        try:
            if grid is None:
                return as_numbers(self.pair.eager(tensors, given))
            return RoundedRun(grid, widens=False).run(self.pair.eager, tensors, given)
        finally:
            self.op.pulse.enter("probe")

    def look(self) -> ExaminedDifference | None:
        """Returns None if the results agree closely. Otherwise it measures what rounding explains."""
        if mismatch := self._wrong_shape_or_dtype():
            return ExaminedDifference(mismatch, sure=True)
        got, least = as_numbers(self.pair.got), self.bars.after(0)
        errors = [self._errors(result, bar.truth) for result, bar in zip(got, least, strict=True)]
        if self._first_outside(errors, least) is None:
            return None
        bars = self.bars.after(_ROUNDED_RUNS)
        for run in range(ROUGH_RUNS):
            if self._first_outside(errors, bars) is not None:
                self.bars.widen(bars, run)
        clear = self.bars.format.clear_shift
        is_smooth = all((b.bound <= a.bound + clear * a.size).all() for a, b in zip(least, bars, strict=True))
        if (at := self._first_outside(errors, bars)) is None:
            return ExaminedDifference(None, is_smooth, self._gross(errors, bars))
        found = self._worst(at, got[at], errors[at], bars[at])
        return ExaminedDifference(found, is_smooth and not self.bars.format.is_narrow)

    def _first_outside(self, errors: Sequence[Tensor], bars: Sequence[Bar]) -> int | None:
        """Returns the position of the first result that has an entry outside its bar."""
        of_terms = self.bars.max_error * self.pair.terms
        for at, (error, bar) in enumerate(zip(errors, bars, strict=True)):
            if (error > bar.bound.clamp(min=of_terms if at >= self.outputs else 0.0)).any():
                return at
        return None

    def _describe(self, position: int) -> tuple[str, int | None]:
        """Returns a result's name, and the input that it is the derivative for."""
        if position >= self.outputs:
            return self.pair.derivatives[position - self.outputs]
        return f"output {position}" if self.outputs > 1 else "the output", None

    def _wrong_shape_or_dtype(self) -> ModeDisagreement | None:
        got, narrow = self.pair.got, self.pair.narrow
        for position, (a, b) in enumerate(zip(got, self.eager, strict=False)):
            where = self._describe(position)[0], position, position < self.outputs
            if a.shape != b.shape:
                return ModeDisagreement("shape", *where, str(list(a.shape)), str(list(b.shape)))
            by_autocast = narrow and (a.dtype in (narrow, torch.float32) or a.is_complex())
            if position < self.outputs and a.dtype != b.dtype and not by_autocast:
                return ModeDisagreement("dtype", *where, dtype_name(a.dtype), dtype_name(b.dtype))
        if len(got) == len(self.eager):
            return None
        return ModeDisagreement("shape", "the list of outputs", 0, True, f"[{len(got)}]", f"[{self.outputs}]")

    def _errors(self, got: Tensor, eager: Tensor) -> Tensor:
        """Returns |got - eager|, or 0 where eager mode has no number or the mode's dtype cannot hold it."""
        errors = gap(got, eager).masked_fill_(~eager.isfinite(), 0.0)
        if self.pair.narrow and _HEADROOM * max(map(largest, self.eager)) > torch.finfo(self.pair.narrow).max:
            errors.masked_fill_(~got.isfinite(), 0.0)
        return errors

    def _worst(self, position: int, got: Tensor, error: Tensor, bar: Bar) -> ModeDisagreement:
        entry = int(error.where(error > bar.bound, 0.0).flatten().argmax())
        value, expected, bound = (float(each.flatten()[entry]) for each in (got, bar.truth, bar.bound))
        name, index = self._describe(position)
        return ModeDisagreement(
            "value" if math.isfinite(value) else "non-finite",
            name,
            position,
            position < self.outputs,
            value,
            expected,
            None if index is None else self.op.flat.slots[index].place,
            entry,
            [int(at) for at in np.unravel_index(entry, got.shape)][: self.eager[position].dim()],
            bound,
            int((error > bar.bound).sum()),
            error.numel(),
            all_zero=not got.any(),
        )

    def _gross(self, errors: Sequence[Tensor], bars: Sequence[Bar]) -> tuple[str, float] | None:
        """Returns the first result whose typical entry is far off, with that relative error."""
        for position, (error, bar) in enumerate(zip(errors, bars, strict=True)):
            if bar.size.any() and (share := float((error / bar.size)[bar.size > 0].median())) > GROSS_ERROR:
                return self._describe(position)[0], share
        return None
