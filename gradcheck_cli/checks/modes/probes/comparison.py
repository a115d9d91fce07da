"""Whether a mode's results differ from eager mode's by more than rounding, a kink or a tie explains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.modes.data import ModeDisagreement, TryMode
from gradcheck_cli.checks.modes.ways.base import ResultPair
from gradcheck_cli.numerics.error_bars import NOISIER, ROUGH_RUNS, ErrorBars, around
from gradcheck_cli.numerics.rerounding import entrywise_moves
from gradcheck_cli.numerics.rounding import PlainFunction, as_numbers, bits_of
from gradcheck_cli.ops.tensors import copies_of, dtype_name, gap, largest
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import FLOAT32, Format, coarsest, format_of
from gradcheck_cli.rounding.tolerances import (
    FEW_ULPS,
    GROSS_ERROR,
    MANY,
    NEARLY_ALL,
    allowed_error,
    breach_limit,
)

_ROUNDED_RUNS = 8
_HEADROOM = 4  # an intermediate may be this much larger than the results, and overflow where they do not
_LEAST_JUMP = 16  # times a shake of the inputs; a smooth result moves by less


@dataclass(frozen=True)
class ExaminedDifference:
    """What is left of a difference from eager mode once rounding is allowed for."""

    disagreement: ModeDisagreement | None
    sure: bool = False  # no kink lies within rounding of these inputs, so no others need be tried
    excused: tuple[str, float] | None = None  # a result that rounding moves grossly, and by what share


class ModeComparison:
    def __init__(self, op: OpUnderTest, request: TryMode, pair: ResultPair) -> None:
        self.op, self.request, self.pair = op, request, pair
        self.eager = pair.eager(pair.tensors, pair.cotangents)
        self.outputs = len(self.eager) - len(pair.derivatives)
        own = [format_of(str(u.dtype)) for u in pair.cotangents]
        self.format: Format = coarsest(request.rounding, *own)
        if pair.narrow:
            self.format = coarsest(self.format, format_of(str(pair.narrow)))
        # Each of the two may be off by what is allowed.
        self.limit = max(2 * allowed_error(self.format, request.max_error), pair.least_error)
        if self.format == FLOAT32 and self.eager[0].is_cuda:  # another algorithm may use TF32
            self.limit = max(self.limit, breach_limit(self.format, request.max_error))

    def look(self) -> ExaminedDifference | None:
        """Returns None if the results agree closely. Otherwise it measures rounding, cheapest way first."""
        if mismatch := self._wrong_shape_or_dtype():
            return ExaminedDifference(mismatch, sure=True)
        got, eager = as_numbers(self.pair.got), as_numbers(self.eager)
        sizes = [self._sizes(position, result) for position, result in enumerate(eager)]
        errors = [self._errors(a, b) for a, b in zip(got, eager, strict=True)]
        bounds = [self.limit * size + floor for size, floor in zip(sizes, self._floors(eager), strict=True)]
        if not _any_past(errors, bounds):
            return None
        noise, jumps = self._own_noise(eager, sizes)
        bounds = [bound + NOISIER * each for bound, each in zip(bounds, noise, strict=True)]
        if _any_past(errors, bounds):
            by_steps = self._error_bars(eager, errors)
            if by_steps is None and self.pair.narrow:
                by_steps = [NOISIER * each for each in self._own_noise(eager, sizes, each_step=True)[0]]
            bounds = list(map(torch.maximum, bounds, by_steps or bounds))
        for position, (error, bound) in enumerate(zip(errors, bounds, strict=True)):
            wrong = int((error > bound).sum())
            # In 16 bits some entries of a large tensor always cross a kink.
            on_kinks = jumps and self.format.is_narrow and wrong < (1 - NEARLY_ALL) * error.numel()
            if wrong and not (on_kinks and error.isfinite().all()):
                found = self._worst(position, got[position], eager[position], error, bound)
                return ExaminedDifference(found, sure=not jumps and not self.format.is_narrow)
        return ExaminedDifference(None, sure=not jumps, excused=self._gross(errors, sizes))

    def _describe(self, position: int) -> tuple[str, int | None]:
        if position >= self.outputs:
            return self.pair.derivatives[position - self.outputs]
        return f"output {position}" if self.outputs > 1 else "the output", None

    def _wrong_shape_or_dtype(self) -> ModeDisagreement | None:
        got, eager = self.pair.got, self.eager
        for position, (a, b) in enumerate(zip(got, eager, strict=False)):
            where = self._describe(position)[0], position, position < self.outputs
            if a.shape != b.shape:
                return ModeDisagreement("shape", *where, str(list(a.shape)), str(list(b.shape)))
            may_be = (self.pair.narrow, torch.float32) if self.pair.narrow else ()
            if (
                position < self.outputs
                and a.dtype not in (b.dtype, *may_be)
                and not (may_be and a.is_complex())
            ):
                return ModeDisagreement("dtype", *where, dtype_name(a.dtype), dtype_name(b.dtype))
        if len(got) != len(eager):
            return ModeDisagreement(
                "shape", "the list of outputs", 0, True, f"[{len(got)}]", f"[{self.outputs}]"
            )
        return None

    def _sizes(self, position: int, result: Tensor) -> Tensor:
        """Returns the magnitude that each entry's error is relative to: its own, or its neighbours'."""
        sizes = result.abs().nan_to_num_(0.0, 0.0)
        terms = self.pair.terms if position >= self.outputs else 0.0
        return torch.maximum(sizes, around(sizes)).clamp_(min=terms) if sizes.numel() else sizes

    def _errors(self, got: Tensor, eager: Tensor) -> Tensor:
        """Returns |got - eager|, or 0 where eager mode has no number or the mode's dtype cannot hold it."""
        errors = gap(got, eager).masked_fill_(~eager.isfinite(), 0.0)
        if self.pair.narrow and _HEADROOM * max(map(largest, self.eager)) > torch.finfo(self.pair.narrow).max:
            errors.masked_fill_(~got.isfinite(), 0.0)
        return errors

    def _floors(self, eager: Sequence[Tensor]) -> list[float]:
        """Returns what underflow explains, and rounding in a result whose terms cancel altogether."""
        residue = FEW_ULPS * min(self.format.eps, FLOAT32.eps) * max(1.0, *map(largest, eager))
        underflow = FEW_ULPS * self.format.smallest
        return [underflow + residue if largest(each) <= MANY * residue else underflow for each in eager]

    def _own_noise(
        self, eager: Sequence[Tensor], sizes: Sequence[Tensor], *, each_step: bool = False
    ) -> tuple[list[Tensor], bool]:
        """Returns how far eager results move when their inputs are rounded otherwise, and if any jumps.

        With `each_step`, so is every result that torch computes on the way.
        """
        pair, step, jumps = self.pair, 2.0 ** (1 - bits_of(self.format)), False
        noise, seed = [torch.zeros_like(result) for result in eager], self.request.point.seed
        least_jump = max(math.sqrt(step), _LEAST_JUMP * step)
        for moves in entrywise_moves(
            pair.eager, pair.tensors, pair.cotangents, eager, step, seed, each_step=each_step
        ):
            self.op.pulse.enter("probe")
            jumps |= moves is None  # the edge of its domain, or a shape that depends on the values
            for most, move, size in zip(noise, moves or (), sizes, strict=False):
                jumps |= bool((move > least_jump * size).any())
                torch.maximum(most, move.nan_to_num_(0.0, 0.0), out=most)
        return [most if jumps or not most.numel() else most.maximum(around(most)) for most in noise], jumps

    def _error_bars(self, eager: Sequence[Tensor], errors: Sequence[Tensor]) -> list[Tensor] | None:
        """Returns what rounding each step explains, or None if the op does not run in float64 for that."""
        pair, call = self.pair, self.pair.plain
        if call is None or not self.request.runs_wider:
            return None
        plain = PlainFunction(lambda *t: tuple(call(*t)), self.outputs, range(self.outputs), self.op.pulse)
        tensors = copies_of(pair.tensors)
        try:
            measured = ErrorBars(plain, tensors, pair.cotangents, self.format, self.request.max_error)
            bars = measured.after(_ROUNDED_RUNS)
            offsets = [self._errors(bar.truth, own) for bar, own in zip(bars, eager, strict=True)]
            for run in range(ROUGH_RUNS):
                bounds = [bar.bound for bar in bars]
                if _any_past(errors, bounds) or _any_past(offsets, bounds):
                    measured.widen(bars, run)
        except Exception as error:
            self.op.carry_on_after(error)
            return None
        bounds = [bar.bound for bar in bars]
        return None if _any_past(offsets, bounds) else bounds  # the float64 run is another function

    def _worst(
        self, position: int, got: Tensor, eager: Tensor, error: Tensor, bound: Tensor
    ) -> ModeDisagreement:
        entry = int(error.where(error > bound, 0.0).flatten().argmax())
        element = [int(index) for index in np.unravel_index(entry, eager.shape)]
        name, index = self._describe(position)
        value = float(got.flatten()[entry])
        return ModeDisagreement(
            "value" if math.isfinite(value) else "non-finite",
            name,
            position,
            position < self.outputs,
            value,
            float(eager.flatten()[entry]),
            None if index is None else self.op.flat.slots[index].place,
            entry,
            element[: self.eager[position].dim()],
            float(bound.flatten()[entry]),
            int((error > bound).sum()),
            error.numel(),
            all_zero=not got.any(),
        )

    def _gross(self, errors: Sequence[Tensor], sizes: Sequence[Tensor]) -> tuple[str, float] | None:
        """Returns the first result whose typical entry is far off, with that relative error."""
        for position, (error, size) in enumerate(zip(errors, sizes, strict=True)):
            if size.any() and (share := float((error / size)[size > 0].median())) > GROSS_ERROR:
                return self._describe(position)[0], share
        return None


def _any_past(errors: Sequence[Tensor], bounds: Sequence[Tensor]) -> bool:
    return any(bool((error > bound).any()) for error, bound in zip(errors, bounds, strict=True))
