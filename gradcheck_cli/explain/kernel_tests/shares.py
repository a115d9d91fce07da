"""Weighs an element-wise assertion by how many elements failed and by how much. The first rule decides.

A wrong formula moves most elements by about their own size. Rounding moves all of them a little, so it
fails either a thin tail narrowly, or most elements at a tolerance that is too tight for the dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median_low

from gradcheck_cli.explain.arrays import PrintedEntry, size
from gradcheck_cli.explain.failure import Confidence, Guess, Interpretation, LoggedSetup, undecided
from gradcheck_cli.explain.kernel_tests.bounds import FAR, GROSS, NARROW_MISS, is_last_bits
from gradcheck_cli.explain.kernel_tests.subject import reading_of_assertion
from gradcheck_cli.explain.kernel_tests.tally import Tally, read_tally
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mismatch import show
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT32, FLOAT64, TF32, format_of

_ISOLATED = 1e-4  # less than a row of any ordinary tensor
_FEW, _MOST, _ALL = 0.05, 0.5, 0.9
_LOOSE_ATOL = 1e-3  # a tolerance that someone chose with rounding in mind
_STRAY_BYTES = 1e15
# The greatest relative difference that a missing, doubled, halved or negated result gives.
_PLAIN_FAULTS = {1.0: "is zero, or twice the other", 0.5: "is half the other", 2.0: "has the opposite sign"}


def read_assertion(
    log: Log, earliest: int, position: int, end: int, setup: LoggedSetup
) -> Interpretation | None:
    tally = read_tally(log, position, end)
    if tally.absolute is None and tally.share is None:
        return None
    tally = replace(tally, settings=setup.settings | tally.settings, dtype=tally.dtype or setup.dtype)
    failed = _Failed(tally)
    guess = next((found for rule in _RULES if (found := rule(failed))), None) or _unsettled(failed)
    reading = reading_of_assertion(log, earliest, position, guess)
    return replace(reading, settings=tally.settings, dtype=tally.dtype)


@dataclass(frozen=True)
class _Failed:
    """A tally as plain numbers. What the text omits is NaN, which meets no condition."""

    tally: Tally

    @property
    def share(self) -> float:
        return _value(self.tally.share)

    @property
    def absolute(self) -> float:
        return _value(self.tally.absolute)

    @property
    def relative(self) -> float:
        return _value(self.tally.relative)

    @property
    def atol(self) -> float:
        return self.tally.settings.get("atol", 0.0)

    @property
    def far(self) -> bool:
        """Whether the worst element missed by much, and by more than the last bits of a large number."""
        last_bits = is_last_bits(self.absolute) and not (self.tally.sampled and self.relative > FAR * GROSS)
        return self.absolute > FAR * self.atol and not last_bits and not self.relative < BFLOAT16.allowance

    @property
    def plain_fault(self) -> str | None:
        if self.tally.sampled:
            return None
        fitting = (peak for peak in _PLAIN_FAULTS if abs(self.relative / peak - 1) < BFLOAT16.allowance)
        return _PLAIN_FAULTS.get(next(fitting, 0.0))

    @property
    def stated(self) -> str:
        tally = self.tally
        if tally.total == 1:
            count = "The values differ"
        elif tally.total:
            count = f"{tally.count:,} of {tally.total:,} elements ({percent(self.share)}) failed"
        elif tally.sampled:
            count = f"Going by the entries shown, {percent(self.share)} of the elements failed"
        else:
            count = f"{percent(self.share)} of the elements failed" if tally.share else "The values differ"
        amount = f", by up to {self.absolute:.4g}" if tally.absolute else ""
        return count + amount + (f" where atol is {self.atol:g}" if amount and self.atol else "")

    @property
    def quote(self) -> list[PrintedEntry]:
        return [entry for entry in (self.tally.share, self.tally.absolute) if entry]

    def wrong(self, confidence: Confidence, why: str, step: str | None = None) -> Guess:
        why = f"{self.stated}. {why}"
        return Guess("wrong-gradient", "value", confidence, why, ("precision",), step, self.quote)

    def harmless(self, cause: str | None, why: str) -> Guess:
        return Guess(
            "precision", cause, "low", f"{self.stated}. {why}", ("wrong-gradient",), quote=self.quote
        )


def _value(entry: PrintedEntry | None) -> float:
    return size(entry.value) if entry else math.nan


def _not_finite(f: _Failed) -> Guess | None:
    if f.tally.absolute is None or math.isfinite(f.absolute):
        return None
    why = "One side holds NaN or infinity. That is usually the op's, but check the reference too."
    return Guess("wrong-gradient", "non-finite", "low", why, ("error", "memory"), quote=[f.tally.absolute])


def _stray_bytes(f: _Failed) -> Guess | None:
    if not (f.absolute > _STRAY_BYTES and f.relative > 0.99):
        return None
    why = f"{f.stated}: so much suggests uninitialized memory, or an overflow."
    return Guess("memory", "uninitialized", "low", why, ("wrong-gradient",), quote=f.quote)


def _one_factor(f: _Failed) -> Guess | None:
    pairs = [pair for pair in f.tally.pairs if max(size(pair.n), size(pair.a)) > 20 * pair.slack]
    if len({size(pair.n) + size(pair.a) for pair in pairs}) < 3:
        return None
    if not any(pair.a for pair in pairs) or not any(pair.n for pair in pairs):
        step = "Look for a result that is never written, or is masked away."
        return f.wrong("medium", "One side shows only zeros.", step) if f.share > _FEW else None
    if not all(pair.n and pair.a for pair in pairs):
        return None
    ratio = median_low((pair.a / pair.n).real for pair in pairs)
    # The entries must keep much closer to the ratio than it is to 1, the more so if rounding could give it.
    distance = abs(ratio - 1)
    allowed = min(distance / (5 if distance > BFLOAT16.allowance else 50), BFLOAT16.allowance * abs(ratio))
    if not distance > TF32.allowance or not all(size(pair.a / pair.n - ratio) < allowed for pair in pairs):
        return None
    why = f"In every entry shown, one side is {show(ratio)} times the other. Noise has no fixed ratio."
    return f.wrong("medium", why, f"Look for a missing or surplus factor of {ratio:.3g}.")


def _within_rounding(f: _Failed) -> Guess | None:
    dtype = f.tally.dtype
    kept = format_of(dtype or "float32")
    stated = (
        f"No failing element{' shown' if f.tally.sampled else ''} is off by more than {f.relative:.2g} of"
    )
    if f.relative <= kept.allowance:
        return f.harmless("roundoff", f"{stated} its value, which rounding in {kept.name} explains.")
    if kept is FLOAT64 and f.relative <= FLOAT32.allowance:
        return f.harmless("downcast", f"{stated} its value, as where a step is computed in float32.")
    if dtype is None and f.relative <= BFLOAT16.allowance and not f.share > _MOST:
        return f.harmless("roundoff", f"{stated} its value, which rounding in a 16-bit dtype explains.")
    return None


def _most_elements(f: _Failed) -> Guess | None:
    if f.tally.total == 1:
        gross = f.far and f.relative > GROSS
        return f.wrong("low", "That is far more than rounding, unless large terms cancel.") if gross else None
    if not f.share >= _MOST:
        return None
    if f.share > _ALL and f.plain_fault:
        why = f"The relative difference peaks at {f.relative:.2g}, as where one side {f.plain_fault}."
        return f.wrong("medium", why)
    if f.far and f.atol >= _LOOSE_ATOL:
        sure = f.absolute > GROSS and (f.tally.total or f.tally.count or 0) > 1 / _FEW
        return f.wrong("medium" if sure else "low", "Rounding does not fail so many at so loose a tolerance.")
    if f.far and f.absolute > GROSS:
        return f.wrong("low", "That is far more than rounding, unless the values themselves are large.")
    # Noise swamps the elements near zero, so it does not leave every relative difference small.
    if f.tally.dtype in ("float32", "float64") and f.share > _ALL and TF32.allowance < f.relative < GROSS:
        return f.wrong(
            "low", f"All are off by {f.relative:.2g} of their value or less, as from a wrong constant."
        )
    return None


def _last_bits(f: _Failed) -> Guess | None:
    if not (is_last_bits(f.absolute) and f.absolute < GROSS) or f.plain_fault or f.tally.sampled:
        return None
    return f.harmless("roundoff", "That is a difference in the last bit or two, as rounding gives.")


def _few_elements(f: _Failed) -> Guess | None:
    if not f.share <= _FEW:
        return None
    isolated = f.share <= _ISOLATED or f.tally.count == 1
    gross = f.far and f.absolute > GROSS
    # Where the tolerance cuts only the tail of the noise, the worst element lies just beyond it.
    in_the_tail = f.absolute <= NARROW_MISS * f.atol or f.absolute < _LOOSE_ATOL or is_last_bits(f.absolute)
    if not gross and (isolated or (in_the_tail and not f.plain_fault)):
        return f.harmless(None, "A wrong formula would fail most. So few suggest rounding, or a kink.")
    index = f.tally.index
    at_a_corner = bool(index) and math.prod(position + 1 for position in index) in (1, f.tally.total)
    if f.share <= _ISOLATED and not at_a_corner:
        why = (
            f"{f.stated}. So few, so far off, may come from a race or from unwritten memory, "
            "and also from inputs that rounding put across a kink."
        )
        step = (
            "Run the kernel several times on the same inputs, and print the indices that fail. If they "
            "change, it is a race or unwritten memory. If not, see whether they lie on a kink or a tie."
        )
        return undecided(
            why, "nondeterminism", "memory", "precision", "wrong-gradient", step=step, quote=f.quote
        )
    why = f"{f.stated}. That fits a bug at a border as well as it fits a race, kinks or rounding."
    step = "Print the indices that fail. A last row, or the edge of a block, points at a mask or a bound."
    return undecided(why, "wrong-gradient", "precision", "nondeterminism", step=step, quote=f.quote)


def _a_part(f: _Failed) -> Guess | None:
    if f.far and f.absolute > GROSS and f.atol >= _LOOSE_ATOL and _FEW < f.share < _MOST:
        return f.wrong("low", "That is too many for a kink, and too far for rounding.")
    return None


def _unsettled(f: _Failed) -> Guess:
    why = f"{f.stated}. That fits a tolerance too tight for the dtype, and also an error in the op."
    return undecided(why, "precision", "wrong-gradient", quote=f.quote)


_RULES: tuple[Callable[[_Failed], Guess | None], ...] = (
    _not_finite,
    _stray_bytes,
    _one_factor,
    _within_rounding,
    _most_elements,
    _last_bits,
    _few_elements,
    _a_part,
)
