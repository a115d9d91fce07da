"""Reasons from the printed numbers of a mismatch. The first rule that applies decides.

No rule gives high confidence: a log shows a few entries of one run, to four digits.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable
from statistics import median_low

from gradcheck_cli.explain.arrays import EntryPair, size
from gradcheck_cli.explain.failure import Confidence, Guess, undecided
from gradcheck_cli.explain.mismatch import Mismatch, show, versus

_SIMPLE_RATIOS = (-1.0, 2.0, 0.5, -2.0, -0.5)


def read_numbers(mismatch: Mismatch) -> Guess | None:
    return next((found for rule in _RULES if (found := rule(mismatch))), None)


def _not_finite(m: Mismatch) -> Guess | None:
    numerical = [entry for entry in m.comparison.numerical if not cmath.isfinite(entry.value)]
    numerical += [pair.numerical for pair in m.comparison.pairs if not cmath.isfinite(pair.n)]
    analytical = [pair for pair in m.comparison.pairs if not cmath.isfinite(pair.a)]
    if numerical and analytical:
        why = "Both sides hold NaN or infinity, so the function itself is not finite at these inputs."
        both = [numerical[0], analytical[0].analytical]
        return Guess("error", "domain", "medium", why, ("wrong-gradient", "memory"), quote=both)
    if not m.comparison.oriented and (numerical or analytical):
        why = "One side holds NaN or infinity, and the text does not say which is the op's."
        return undecided(why, "wrong-gradient", "error")
    if numerical:
        why = (
            "The finite differences hold NaN or infinity: the forward is not finite within eps of the input."
        )
        return Guess("error", "domain", "low", why, ("precision", "memory"), quote=[numerical[0]])
    if analytical:
        why = f"The derivative is not finite where the finite differences are: {versus(analytical[0])}."
        return Guess("wrong-gradient", "non-finite", "medium", why, ("memory", "error"), quote=analytical[0])
    return None


def _garbage(m: Mismatch) -> Guess | None:
    if not (m.off and m.comparison.oriented):
        return None
    worst = m.off[0]
    if size(worst.a) < 1e12 * max(1.0, *(size(pair.n) for pair in m.pairs)):
        return None
    why = f"The derivative is so large that it looks like uninitialized memory: {versus(worst)}."
    return Guess("memory", "uninitialized", "low", why, ("wrong-gradient", "precision"), quote=worst)


def _constant_ratio(m: Mismatch) -> Guess | None:
    clear = [
        pair for pair in m.nonzero if max(size(pair.n), size(pair.a)) > max(20 * pair.slack, m.scale / 20)
    ]
    if not clear or not m.off or not all(pair.n and pair.a for pair in clear):
        return None
    ratio = median_low((pair.a / pair.n).real for pair in clear)
    if not 1e-3 < abs(ratio) < 1e3:
        return None
    # The entries must keep much closer to the ratio than the ratio is to 1.
    allowed = min(abs(1 - 1 / ratio) / 5, 0.15 if m.grid else 0.02)
    if any(size(pair.a / ratio - pair.n) > allowed * size(pair.n) + pair.slack for pair in clear):
        return None
    distinct = len({f"{size(pair.a):.2g}" for pair in clear})
    simple = any(abs(ratio / known - 1) < (0.1 if m.grid else 0.002) for known in _SIMPLE_RATIOS)
    # Rounding x + eps, or a step that is too large, also scales entries alike, but only a little.
    if abs(ratio - 1) < 0.25 and (m.grid or m.eps >= 1e-2):
        return None
    if distinct < 3 and not simple and not (m.wide and len(clear) > 2):
        return None
    if distinct == 1 and ratio > 0 and len(clear) == 1:
        return None  # half the slope is also what one kink gives
    what = "the opposite sign" if abs(ratio + 1) < 0.02 else f"{ratio:.4g} times the numerical value"
    why = f"Every sizeable entry of the derivative has {what} ({versus(clear[0])}). Noise has no fixed ratio."
    step = f"Look for a missing or surplus factor of {ratio:.3g}."
    confidence: Confidence = "medium" if distinct > 1 or ratio < 0 else "low"
    return Guess("wrong-gradient", "value", confidence, why, ("precision",), step, quote=clear[0])


def _round_off(m: Mismatch) -> Guess | None:
    grid = m.grid
    if grid is None or (m.pairs and not m.off):
        return None
    outliers = [pair for pair in m.off if not grid.may_explain(pair)]
    if len(outliers) > len(m.nonzero) / 20 or not all(pair.a for pair in outliers) or _one_sided(m) > 3:
        return None
    cause = "downcast" if m.wide else "roundoff"
    why = (
        f"The numerical entries are multiples of about {grid.step:.3g}, a power of two over 2·eps "
        f"(eps {grid.eps:g}): the mark of round-off"
    )
    if m.wide:
        why += ", and in float64 of narrower arithmetic inside the op, or of a huge output"
    if not m.off:
        why += ". The other side is cut off."
        shown = next(entry for entry in m.comparison.numerical if entry.value)
        return Guess("precision", cause, "low", why, ("wrong-gradient",), quote=[shown])
    why += f". The errors are of that order ({versus(m.off[0])}), and could hide a real one as small."
    # With a large step the errors that show may all be tolerated, and the failing entry be hidden.
    failure_shows = m.comparison.shape is not None or not m.coarse_step
    sure = failure_shows and grid.step < m.scale / 5 and all(map(grid.explains, m.off))
    confidence: Confidence = "medium" if sure and _one_sided(m) < 2 else "low"
    return Guess("precision", cause, confidence, why, ("wrong-gradient",), quote=m.off[0])


def _one_sided(m: Mismatch) -> int:
    """Returns how many entries are too large, or too small, if all of them are. Rounding errs both ways."""
    ratios = {size(pair.a) / size(pair.n) for pair in m.nonzero if size(pair.n) > m.scale / 10}
    return len(ratios) if ratios and (min(ratios) > 1.1 or max(ratios) < 0.9) else 0


def _huge_differences(m: Mismatch) -> Guess | None:
    analytical = max((size(pair.a) for pair in m.pairs), default=0.0)
    # Over 2 * eps, a change in the output that has nothing to do with the step becomes enormous.
    threshold = max(50 * analytical, 20.0) if analytical else 5e-3 / m.eps + 20
    huge = [entry for entry in m.comparison.numerical if size(entry.value) > threshold]
    if not huge or not m.comparison.oriented:
        return None
    largest = max(huge, key=lambda entry: size(entry.value))
    beside = f", beside analytical ones of at most {analytical:.4g}" if m.pairs else ""
    opening = (
        f"Numerical entries reach {show(largest.value)}{beside}: the output moved far more than the step"
    )
    shown = len(m.comparison.numerical)
    rows = m.comparison.shape[0] if m.comparison.shape else 6
    # A jump is met by the few inputs that lie on it. A random forward differs whichever input moves.
    widespread = len(huge) > shown / rows and len(huge) >= shown / 5
    if widespread or shown == 1:
        why = (
            f"{opening}, in {len(huge)} of the {shown} shown. A forward that differs on each call does that."
        )
        confidence: Confidence = (
            "medium" if len(huge) > 3 and m.pairs and not m.comparison.selected else "low"
        )
        return Guess(
            "nondeterminism", "randomness", confidence, why, ("precision", "memory"), quote=[largest]
        )
    why = f"{opening}, in only {len(huge)} of the {shown} shown. A jump within eps of an input does that."
    return Guess(
        "precision", "kink", "low", why, ("nondeterminism", "memory", "wrong-gradient"), quote=[largest]
    )


def _ties(m: Mismatch) -> Guess | None:
    """Finds a kink: there a central difference gives the mean of two slopes, and the backward one of them."""
    if not m.off or not m.comparison.oriented or m.comparison.selected:
        return None
    slopes = [pair.a for pair in m.nonzero if pair.a][:200] or [1.0]

    def is_halfway(pair: EntryPair) -> bool:
        sides = [pair.a] if pair.a else slopes
        return any(size(2 * pair.n - side) <= 3 * pair.slack + 2e-3 * size(side) for side in sides)

    if not all(map(is_halfway, m.off)) or (len(m.off) > len(m.nonzero) / 2 and all(pair.a for pair in m.off)):
        return None
    why = (
        f"Each entry that is off lies halfway between zero and a slope ({versus(m.off[0])}), "
        "as at a tie or a bend."
    )
    return Guess("precision", "kink", "low", why, ("wrong-gradient",), quote=m.off[0])


def _zero_side(m: Mismatch) -> Guess | None:
    if not m.off or not m.comparison.oriented:
        return None
    worst = m.off[0]
    confidence: Confidence = "low" if m.comparison.selected or len(m.off) < 2 else "medium"
    if not any(pair.a for pair in m.pairs):
        why = f"The analytical side shows only zeros, though the output does move ({versus(worst)})."
        if m.setup.check == "gradgradcheck":
            step = "Look for once_differentiable, or a backward that leaves the graph."
            return Guess("wrong-gradient", "contract", confidence, why, ("error",), step, quote=worst)
        step = "Look for a gradient that is returned as None, detached, or never written."
        return Guess("wrong-gradient", "value", confidence, why, ("error", "precision"), step, quote=worst)
    if any(entry.value for entry in m.comparison.numerical) or any(pair.n for pair in m.pairs):
        return None
    why = f"The numerical side shows only zeros ({versus(worst)}): "
    if m.narrow and not m.coarse_step:
        why += "below float64, a step this small can vanish in rounding."
        return Guess("precision", "roundoff", "low", why, ("wrong-gradient",), quote=worst)
    why += "the forward ignores the step. It rounds, caches or never ran, yet the backward claims a slope."
    if m.wide:
        return Guess("wrong-gradient", "value", "low", why, ("precision", "error"), quote=worst)
    return undecided(why, "wrong-gradient", "precision", "error", quote=worst)


def _signs(m: Mismatch) -> Guess | None:
    def mirrored(pair: EntryPair) -> bool:
        return any(
            size(pair.n - image) <= 2 * pair.slack + 2e-3 * size(pair.n)
            for image in (-pair.a, pair.a.conjugate(), -pair.a.conjugate())
        )

    if not m.far_off or not all(map(mirrored, m.off)):
        return None
    worst = m.off[0]
    why = f"The entries that are off have the right size and a wrong sign ({versus(worst)})."
    step = "Look for a missing or surplus conj()." if worst.n.imag else "Look for a dropped sign."
    return Guess("wrong-gradient", "value", "medium", why, ("precision",), step, quote=worst)


def _misplaced(m: Mismatch) -> Guess | None:
    if m.comparison.shape is None or not m.far_off:
        return None
    numerical = sorted((pair.numerical for pair in m.pairs), key=lambda entry: entry.value.real)
    analytical = sorted((pair.analytical for pair in m.pairs), key=lambda entry: entry.value.real)
    if any(EntryPair(n, a).error > 1e-3 * m.scale for n, a in zip(numerical, analytical, strict=True)):
        return None
    why = f"Both sides hold the same values, in different places ({versus(m.off[0])})."
    step = "Look for a transposition, or for indices or strides in the wrong order."
    return Guess("wrong-gradient", "value", "medium", why, ("memory",), step, quote=m.off[0])


def _shared_differently(m: Mismatch) -> Guess | None:
    if m.comparison.shape is None or not m.far_off or len(m.pairs) != len(m.comparison.pairs):
        return None
    rows, width = m.comparison.shape
    columns = [m.pairs[column::width] for column in range(width)]
    if rows < 2 or any(
        size(sum(pair.n - pair.a for pair in column)) > sum(pair.slack for pair in column)
        for column in columns
    ):
        return None
    why = (
        f"Entries differ ({versus(m.off[0])}), but each output's total agrees. An op that assumes a "
        "symmetric input does that, as do ties and wrong indices."
    )
    step = "If the op assumes a symmetric or otherwise constrained input, build it in the checked function."
    return undecided(why, step=step, quote=m.off[0])


def _stated_error(m: Mismatch) -> Guess | None:
    worst, limit = m.comparison.worst, m.comparison.limit
    if worst is None:
        return None
    error = size(worst.value)
    if not cmath.isfinite(worst.value):
        why = "The largest error is not finite, and the text does not show on which side."
        return undecided(why, "wrong-gradient", "error", quote=[worst])
    if limit is None:
        if m.off or error < 1e3 * max(m.scale, 1.0):
            return None
        why = f"The entries shown agree, but a hidden one is off by {error:.4g}, as across a jump."
        return undecided(why, "precision", "nondeterminism", "memory", quote=[worst])
    stated = f"The error is {show(worst.value)} against a bound of {limit:g}"
    if error <= 10 * limit and error < 0.1:
        why = f"{stated}. Such a narrow miss is usually noise in the finite differences."
        return Guess("precision", None, "low", why, ("wrong-gradient",), quote=[worst])
    return undecided(f"{stated}. One figure cannot tell a kink from a wrong gradient.", quote=[worst])


def _agreement(m: Mismatch) -> Guess | None:
    if m.off or not m.nonzero or m.comparison.selected:
        return None
    shown = max(m.nonzero, key=lambda pair: size(pair.n))
    if m.comparison.shape:
        why = (
            "Both sides agree in every entry to about the digits printed, so the tolerance is tighter still."
        )
        return Guess("precision", None, "low", why, ("wrong-gradient",), quote=shown)
    why = f"The visible entries agree ({len(m.nonzero)} of them not zero), so few are off"
    if m.narrow:
        why += ", as where a step crosses a kink. Rounding alone would disturb most of them."
        cause = "kink" if m.coarse_step else None
        return Guess("precision", cause, "low", why, ("wrong-gradient",), quote=shown)
    step = "Call torch.set_printoptions(profile='full') before the check, to see the entries that are off."
    return undecided(f"{why}. That fits a kink, and also a bug at a border.", step=step, quote=shown)


def _small_errors(m: Mismatch) -> Guess | None:
    if not m.nonzero or m.far_off or not (m.off or m.comparison.selected):
        return None
    worst = max(m.nonzero, key=lambda pair: pair.error)
    why = f"The errors are small, at most {worst.error / m.scale:.2%} of the largest entry ({versus(worst)})"
    if m.narrow:
        why += ", as is usual below float64."
        return Guess("precision", None, "low", why, ("wrong-gradient",), quote=worst)
    if m.coarse_step:
        why += f", as a step of {m.eps:g} gives on a curved function."
        return Guess("precision", "truncation", "low", why, ("wrong-gradient",), quote=worst)
    return undecided(f"{why}. That fits an approximate backward, and also a noisy forward.", quote=worst)


def _large_errors(m: Mismatch) -> Guess | None:
    if not m.far_off:
        return None
    worst = m.far_off[0]
    why = f"{len(m.far_off)} of the {len(m.nonzero)} non-zero entries shown are far off ({versus(worst)})"
    share = m.comparison.failing_share
    few = share < 0.1 if share is not None else len(m.far_off) <= len(m.nonzero) / 4
    if len(m.nonzero) < 3 and not (m.wide and m.comparison.shape and len(m.pairs) > 1):
        return undecided(f"So few entries ({versus(worst)}) cannot tell a kink from a bug.", quote=worst)
    # An entry that the backward leaves at zero may as well be one that it forgot.
    if few and m.narrow and m.coarse_step and any(pair.a for pair in m.far_off):
        why += ". The rest agree, as where a step crosses a kink."
        return Guess("precision", "kink", "low", why, ("wrong-gradient",), quote=worst)
    if m.wide and not m.coarse_step:
        why += ", which rounding in float64 does not explain."
        if few and all(pair.n and pair.a for pair in m.far_off):
            return undecided(f"{why} So few may lie on a kink.", quote=worst)
        confidence: Confidence = "low" if few else "medium"
        return Guess("wrong-gradient", "value", confidence, why, ("precision", "nondeterminism"), quote=worst)
    if few or (m.narrow and not m.coarse_step and not m.grid):
        return undecided(f"{why}, but the text does not show how noisy the differences are.", quote=worst)
    why += ", by more than rounding explains."
    return Guess("wrong-gradient", "value", "low", why, ("precision", "memory"), quote=worst)


_RULES: tuple[Callable[[Mismatch], Guess | None], ...] = (
    _not_finite,
    _garbage,
    _constant_ratio,
    _round_off,
    _huge_differences,
    _ties,
    _zero_side,
    _signs,
    _misplaced,
    _shared_differently,
    _stated_error,
    _agreement,
    _small_errors,
    _large_errors,
)
