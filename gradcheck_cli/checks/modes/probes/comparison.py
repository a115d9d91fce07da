"""Holds a mode's results to the error bars of eager mode, which come from rounding its steps anew."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.modes.data import TryMode
from gradcheck_cli.checks.modes.judge import opening
from gradcheck_cli.checks.modes.ways.base import ResultPair, Way
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import ROUGH_RUNS, Bar, ErrorBars
from gradcheck_cli.numerics.rounding import Grid, RoundedRun, as_numbers
from gradcheck_cli.ops.tensors import dtype_name, gap, largest
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Size, Verdict
from gradcheck_cli.results.phrases import apart, number, percent
from gradcheck_cli.rounding.formats import FLOAT32, coarsest, format_of
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, allowed_error, breach_limit

_COMPARED_WITH = {"vmap": "a loop", "stream": "the default stream"}
_ROUNDED_RUNS = 8
_HEADROOM = 4  # an intermediate may be this much larger than the results, and overflow where they do not


@dataclass(frozen=True)
class ExaminedDifference:
    """What is left of a difference from eager mode once rounding is allowed for."""

    disagreement: Finding | None = None
    sure: bool = True  # no kink lies within rounding of these inputs, so no others need be tried
    excused: str | None = None  # a clause on a result that rounding moves grossly


class ModeComparison:
    def __init__(self, op: OpUnderTest, request: TryMode, way: Way, pair: ResultPair) -> None:
        """Runs eager mode, and raises what it raises."""
        self.op, self.request, self.way, self.pair = op, request, way, pair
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
            rounded = RoundedRun(grid, widens=False)
            results = attempt(lambda: rounded.run(self.pair.eager, tensors, given))
            # An op that validates its steps may still take rounded inputs.
            return results or as_numbers(self.pair.eager(*rounded.admit(tensors, given)))
        finally:
            self.op.pulse.enter("probe")

    def look(self) -> ExaminedDifference:
        """Compares the results. Rounding is measured only if they do not agree closely."""
        if mismatch := self._wrong_shape_or_dtype():
            return ExaminedDifference(mismatch)
        got, least = as_numbers(self.pair.got), self.bars.after(0)
        errors = [self._errors(result, bar.truth) for result, bar in zip(got, least, strict=True)]
        if self._first_outside(errors, least) is None:
            return ExaminedDifference()
        bars = self.bars.after(_ROUNDED_RUNS)
        for run in range(ROUGH_RUNS):
            if self._first_outside(errors, bars) is not None:
                self.bars.widen(bars, run)
        clear = self.bars.format.shift_above_noise
        is_smooth = all((b.bound <= a.bound + clear * a.size).all() for a, b in zip(least, bars, strict=True))
        if (at := self._first_outside(errors, bars)) is None:
            return ExaminedDifference(None, is_smooth, self._gross(errors, bars))
        found = self._wrong_value(at, got[at], errors[at], bars[at])
        return ExaminedDifference(found, is_smooth and not self.bars.format.is_narrow)

    def _first_outside(self, errors: Sequence[Tensor], bars: Sequence[Bar]) -> int | None:
        """Returns the position of the first result that has an entry outside its bar."""
        of_terms = self.bars.max_error * self.pair.terms
        for at, (error, bar) in enumerate(zip(errors, bars, strict=True)):
            if (error > bar.bound.clamp(min=of_terms if at >= self.outputs else 0.0)).any():
                return at
        return None

    def _name(self, position: int) -> str:
        if position >= self.outputs:
            return self.pair.derivatives[position - self.outputs][0]
        return f"output {position}" if self.outputs > 1 else "the output"

    def _finding(self, position: int, cause: str, claim: str, seen: str, expected: str) -> Finding:
        """Returns the finding on one result. `seen` is a clause such as "it is 3"."""
        mode, is_output = self.request.mode, position < self.outputs
        verdict: Verdict = "wrong-output" if is_output else "wrong-gradient"
        other = (
            "the backward" if mode == "forward" and not is_output else _COMPARED_WITH.get(mode, "eager mode")
        )
        summary = f"{opening(mode, self.way.name)}, {claim}."
        evidence = [f"When {self.way.circumstance}, {seen}, and {other} gives {expected}."]
        index = None if is_output else self.pair.derivatives[position - self.outputs][1]
        place = None if index is None else self.op.flat.slots[index].place
        known: Conditions = {"position": position, "entry": 0, "bound": 0.0, "off_ties": False}
        return finding(verdict, cause, summary, evidence, self.request.point, place, conditions=known)

    def _wrong_shape_or_dtype(self) -> Finding | None:
        got, narrow = self.pair.got, self.pair.narrow
        for at, (a, b) in enumerate(zip(got, self.eager, strict=False)):
            claim = f"{self._name(at)} has the wrong"
            if a.shape != b.shape:
                return self._finding(at, "contract", f"{claim} shape", f"it is {[*a.shape]}", f"{[*b.shape]}")
            by_autocast = narrow and (a.dtype in (narrow, torch.float32) or a.is_complex())
            if at < self.outputs and a.dtype != b.dtype and not by_autocast:
                seen, expected = f"it is {dtype_name(a.dtype)}", dtype_name(b.dtype)
                return self._finding(at, "contract", f"{claim} dtype", seen, expected)
        if len(got) == len(self.eager):
            return None
        return self._finding(
            0, "contract", "an output is missing", f"the op gives {len(got)}", str(self.outputs)
        )

    def _errors(self, got: Tensor, eager: Tensor) -> Tensor:
        """Returns |got - eager|, or 0 where eager mode has no number or the mode's dtype cannot hold it."""
        errors = gap(got, eager).masked_fill_(~eager.isfinite(), 0.0)
        if self.pair.narrow and _HEADROOM * max(map(largest, self.eager)) > torch.finfo(self.pair.narrow).max:
            errors.masked_fill_(~got.isfinite(), 0.0)
        return errors

    def _wrong_value(self, position: int, got: Tensor, error: Tensor, bar: Bar) -> Finding:
        """Returns the finding on a result's worst entry."""
        entry = int(error.where(error > bar.bound, 0.0).flatten().argmax())
        element = [int(at) for at in np.unravel_index(entry, got.shape)][: self.eager[position].dim()]
        value, expected, bound = (float(each.flatten()[entry]) for each in (got, bar.truth, bar.bound))
        cause, claim = ("value", "is wrong") if math.isfinite(value) else ("non-finite", "is not finite")
        claim = f"{self._name(position)} {claim if got.any() else 'is silently zero'}"
        seen, wanted = apart(value, expected)
        which = f"its element {element}" if element else "it"
        found = self._finding(position, cause, claim, f"{which} is {seen}", wanted)
        wrong, total = int((error > bar.bound).sum()), error.numel()
        extent = f" Wrong entries: {wrong:,} of {total:,}." if total > 1 else ""
        allowed = f"A difference of up to {number(bound, 2)} would be acceptable there.{extent}"
        # Under vmap, and at a second shape, the element is none of the user's input.
        is_users = found.input and element and self.request.mode != "vmap" and "again" not in self.way.name
        relative = abs(value - expected) / max(abs(value), abs(expected)) if cause == "value" else None
        return replace(
            found,
            evidence=[*found.evidence, allowed],
            element=element if is_users else None,
            size=Size(relative, wrong / total),
            conditions=found.conditions | {"entry": entry, "bound": bound, "all_zero": not got.any()},
        )

    def _gross(self, errors: Sequence[Tensor], bars: Sequence[Bar]) -> str | None:
        """Returns a clause on the first result whose typical entry is far off."""
        for position, (error, bar) in enumerate(zip(errors, bars, strict=True)):
            if bar.size.any() and (share := float((error / bar.size)[bar.size > 0].median())) > GROSS_ERROR:
                return f"rounding alone changes {self._name(position)} by {percent(share)}"
        return None
