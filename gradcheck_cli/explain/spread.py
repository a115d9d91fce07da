"""Rules for a mismatch with no telling pattern, where all that is left is how many are off and how far."""

from __future__ import annotations

import cmath
from collections.abc import Sequence

from gradcheck_cli.explain.arrays import PrintedEntry
from gradcheck_cli.explain.comparison import size
from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.mismatch import Mismatch, show, versus


def _undecided(why: str, step: str | None = None, *, quote: Sequence[PrintedEntry]) -> Guess:
    return Guess("inconclusive", None, "low", why, ("wrong-gradient", "precision"), step, quote)


def shared_differently(m: Mismatch) -> Guess | None:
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
    return _undecided(why, step, quote=m.off[0])


def stated_error(m: Mismatch) -> Guess | None:
    worst, limit = m.comparison.worst, m.comparison.limit
    if worst is None:
        return None
    error = size(worst.value)
    if not cmath.isfinite(worst.value):
        why = "The largest error is not finite, and the text does not show on which side."
        return Guess("inconclusive", None, "low", why, ("wrong-gradient", "error"), quote=[worst])
    if limit is None:
        if m.off or error < 1e3 * max(m.scale, 1.0):
            return None
        why = f"The entries shown agree, but a hidden one is off by {error:.4g}, as across a jump."
        return Guess(
            "inconclusive", None, "low", why, ("precision", "nondeterminism", "memory"), quote=[worst]
        )
    stated = f"The error is {show(worst.value)} against a bound of {limit:g}"
    if error <= 10 * limit and error < 0.1:
        why = f"{stated}. So narrow a miss is usually noise in the finite differences."
        return Guess("precision", None, "low", why, ("wrong-gradient",), quote=[worst])
    return _undecided(f"{stated}. One figure cannot tell a kink from a wrong gradient.", quote=[worst])


def agreement(m: Mismatch) -> Guess | None:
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
    return _undecided(f"{why}. That fits a kink, and also a bug at a border.", step, quote=shown)


def small_errors(m: Mismatch) -> Guess | None:
    if not m.nonzero or m.far_off or not (m.off or m.comparison.selected):
        return None
    worst = max(m.nonzero, key=lambda pair: pair.error)
    why = f"The errors are small, at most {worst.error / m.scale:.2%} of the largest entry ({versus(worst)})"
    if m.narrow:
        why += ", as a narrow dtype gives."
        return Guess("precision", None, "low", why, ("wrong-gradient",), quote=worst)
    if m.coarse_step:
        why += f", as a step of {m.eps:g} gives on a curved function."
        return Guess("precision", "truncation", "low", why, ("wrong-gradient",), quote=worst)
    return _undecided(f"{why}. That fits an approximate backward, and also a noisy forward.", quote=worst)


def large_errors(m: Mismatch) -> Guess | None:
    if not m.far_off:
        return None
    worst = m.far_off[0]
    why = f"{len(m.far_off)} of the {len(m.nonzero)} non-zero entries shown are far off ({versus(worst)})"
    share = m.comparison.failing_share
    few = size(share.value) < 10 if share else len(m.far_off) <= len(m.nonzero) / 4
    if len(m.nonzero) < 3 and not (m.wide and m.comparison.shape and len(m.pairs) > 1):
        return _undecided(f"So few entries ({versus(worst)}) cannot tell a kink from a bug.", quote=worst)
    # An entry that the backward leaves at zero may as well be one that it forgot.
    if few and m.narrow and m.coarse_step and any(pair.a for pair in m.far_off):
        why += ". The rest agree, as where a step crosses a kink."
        return Guess("precision", "kink", "low", why, ("wrong-gradient",), quote=worst)
    if m.wide and not m.coarse_step:
        why += ", which rounding in float64 does not explain."
        if few and all(pair.n and pair.a for pair in m.far_off):
            return _undecided(f"{why} So few may lie on a kink.", quote=worst)
        return Guess(
            "wrong-gradient",
            "value",
            "low" if few else "medium",
            why,
            ("precision", "nondeterminism"),
            quote=worst,
        )
    if few or (m.narrow and not m.coarse_step and not m.grid):
        return _undecided(f"{why}, but the text does not show how noisy the differences are.", quote=worst)
    why += ", by more than rounding explains."
    return Guess("wrong-gradient", "value", "low", why, ("precision", "memory"), quote=worst)
