"""Weighs each tensor's printed error against its siblings'. Rounding treats them much alike, a bug does not.

Passing tests print these figures too. So a table is a failure only if an assertion names one of its rows,
or if the figures themselves are plainly wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradcheck_cli.explain.failure import Confidence, Guess, Interpretation, undecided
from gradcheck_cli.explain.kernel_tests.bounds import FAR, GROSS, NARROW_MISS, is_last_bits
from gradcheck_cli.explain.kernel_tests.figures import Figure, Measure, find_tables
from gradcheck_cli.explain.kernel_tests.subject import Subject, reading_about
from gradcheck_cli.explain.log import Log
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.rounding.formats import BFLOAT16, TF32

# The most telling first. The largest relative error comes last, since an element near zero decides it.
_MEASURES = [
    Measure(*kind, baseline=False) for kind in ((True, False), (False, True), (False, False), (True, True))
]
_SOUND = BFLOAT16.allowance  # a relative error that rounding explains in some dtype
_OTHER_SCALES = 100  # absolute errors also differ because the tensors' sizes do
_MAX_NAMED = 4


def find_failing_tables(log: Log) -> Iterator[tuple[int, Interpretation]]:
    """Yields each failure once, though its figure may stand in the message, the log and the summary."""
    tables = list(find_tables(log))
    asserted = {figure for table in tables for figure in table if figure.asserted}
    failing: dict[Figure, tuple[int, int, Interpretation]] = {}
    for table in tables:
        if found := _weigh(log, table, asserted):
            worst, reading = found
            if worst not in failing or len(table) > failing[worst][0]:
                failing[worst] = len(table), worst.position, reading
    return ((position, reading) for _, position, reading in failing.values())


def _weigh(log: Log, table: list[Figure], asserted: set[Figure]) -> tuple[Figure, Interpretation] | None:
    rows = next((rows for measure in _MEASURES if (rows := [f for f in table if f.measure == measure])), [])
    failed = next((figure for figure in rows if figure in asserted), None)
    if not failed and (len(rows) < 2 or not any(figure.of_gradient for figure in rows)):
        return None
    rows.sort(key=lambda figure: -figure.value if math.isfinite(figure.value) else -math.inf)
    found = _not_finite(rows) or _far_worse(rows, table, failed) or _all_far_off(rows, failed)
    if found is None and failed:
        found = _only_asserted(failed, rows)
    if found is None:
        return None
    guess, bad = found
    if not failed and not any(figure.of_gradient or figure.of_output for figure in bad):
        return None
    subject: Subject = "unknown"
    # A wrong forward spoils the gradients too, so it is the one to mend.
    if any(figure.of_output for figure in bad):
        subject = "output"
    elif any(figure.of_gradient for figure in bad):
        subject = "gradient"
    shown = sorted(figure.position for figure in rows[: 2 * _MAX_NAMED])
    return failed or bad[0], reading_about(subject, guess, [log.clue(guess.reason, *shown)])


def _not_finite(rows: list[Figure]) -> tuple[Guess, list[Figure]] | None:
    bad = [figure for figure in rows if not math.isfinite(figure.value)]
    if not bad or rows[0].measure == Measure(relative=True, largest=True, baseline=False):
        return None
    why = f"The error of {_names(bad)} is not finite. Check that the reference is."
    return Guess("wrong-gradient", "non-finite", "low", why, ("error", "memory")), bad


def _far_worse(
    rows: list[Figure], table: list[Figure], failed: Figure | None
) -> tuple[Guess, list[Figure]] | None:
    measure = rows[0].measure
    plain = {f.tensor: f.value for f in table if f.measure == measure._replace(baseline=True)}
    if plain:
        bad = [f for f in rows if f.value > max(FAR * plain.get(f.tensor, math.inf), _SOUND)]
        if not bad:
            return None
        why = f"{_errors(bad)}, where plain torch in the same dtype has {plain[bad[0].tensor]:.3g}."
        return _wrong("medium", why, bad), bad
    for cut in range(1, len(rows)):
        bad, least, sound = rows[:cut], rows[cut - 1].value, rows[cut].value
        if measure.relative:
            clear = least > max(FAR * sound, NARROW_MISS * _SOUND) and sound <= _SOUND
            lone = bad == [failed] and least > max(FAR * sound, TF32.allowance) and sound > 0
        else:
            clear = False
            lone = least > max(_OTHER_SCALES * sound, GROSS) and not is_last_bits(least)
        if clear or lone:
            why = f"{_errors(bad)}, against at most {sound:.3g} for {_names(rows[cut:])}. "
            why += "Rounding would treat them alike"
            why += "." if measure.relative else ", unless their values differ as much in size."
            return _wrong("medium" if clear and not measure.largest else "low", why, bad), bad
    return None


def _all_far_off(rows: list[Figure], failed: Figure | None) -> tuple[Guess, list[Figure]] | None:
    measure = rows[0].measure
    bad = [figure for figure in rows if figure.value > GROSS]
    # Figures that are all near 1 may be ratios of two norms that agree.
    if not failed and (len(bad) < 2 or all(abs(figure.value - 1) < GROSS for figure in rows)):
        return None
    if not bad or not measure.relative or measure.largest:
        return None
    return _wrong("low", f"{_errors(bad)}: far more than rounding adds.", bad), bad


def _only_asserted(failed: Figure, rows: list[Figure]) -> tuple[Guess, list[Figure]]:
    others = [figure for figure in rows if figure != failed]
    stated = _errors([failed]) + (f", against {others[0].value:.3g} for {others[0].tensor}" if others else "")
    alike = failed.value <= NARROW_MISS * others[0].value if others else True
    if failed.measure.relative and failed.value <= _SOUND and alike:
        why = f"{stated}. Rounding in a 16-bit dtype or in TF32 gives that much."
        return Guess("precision", "roundoff", "low", why, ("wrong-gradient",)), [failed]
    why = f"{stated}. That fits a long sum in low precision, and also a small error in the op."
    return undecided(why, "precision", "wrong-gradient"), [failed]


def _wrong(confidence: Confidence, why: str, bad: list[Figure]) -> Guess:
    step = f"Start with the code that computes {_names([each for each in bad if each.of_output] or bad)}."
    return Guess("wrong-gradient", "value", confidence, why, ("precision",), step)


def _names(figures: list[Figure]) -> str:
    return listed([figure.tensor for figure in figures], _MAX_NAMED)


def _errors(bad: list[Figure]) -> str:
    kind = "relative error" if bad[0].measure.relative else "error"
    return f"The {kind} of {_names(bad)} is {'at least ' if len(bad) > 1 else ''}{bad[-1].value:.3g}"
