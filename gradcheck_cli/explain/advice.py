"""What to do next. Remedies are the catalog's; only a verdict without a cause needs words of its own."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Clue, Guess, LoggedSetup
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mentions import DTYPE_WARNING, first_raised
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.model import Verdict

_MEASURE = (
    "Measure it: add --spec op.yaml to get a starter spec{}, put in your op, and `gradcheck-doctor run` it."
)
_COMPARE = (
    "Measure it against the reference, with error bars for rounding: write a spec with `reference: "
    "ops.py:plain` and `checks: [reference]`, and `gradcheck-doctor run` it. Add --spec op.yaml here to "
    "start one, or use `gradcheck-doctor init ops.py:op --reference ops.py:plain`."
)
_SCAN = (
    "If this came from training, `gradcheck-doctor scan train.py` looks for the module and the step. "
    "Under a gradient scaler, an overflow now and then is normal."
)
_ROUNDING_OR_NOT = (
    "Run the reference in float64, and also in the op's dtype. Rounding puts the op about as far from the "
    "first as the second is; a bug puts it much further."
)
# An experiment that tells the verdict's causes apart.
_WITHOUT_A_CAUSE: dict[Verdict, str] = {
    "precision": "Repeat the check in float64 with eps=1e-6. If it still fails, suspect the backward. "
    "A looser atol only hides real errors.",
    "nondeterminism": "Run the backward twice on the same inputs and subtract. A difference near rounding "
    "is harmless: pass a nondet_tol just above it, about 1e-12 in float64. "
    "A larger one is a race, unwritten memory or a random draw.",
    "inconclusive": "Repeat the check in float64 on small, seeded inputs, and keep all its output.",
}
UNDER_A_SCALER = Guess(
    "inconclusive",
    None,
    "low",
    "The text shows a gradient scaler. It raises its scale until a gradient overflows, and then skips that "
    "step, so NaN or infinity may be normal.",
    ("wrong-gradient", "precision"),
    "Print the scale at each step. If it levels off, nothing is wrong, and anomaly mode or "
    "error_if_nonfinite stops too early. If it keeps falling, or the loss is not finite, there is a fault.",
)
_WRONG_JVP = "Derive the jvp again. It is separate from the backward, which may well be right."
_RETURNED_FALSE = (
    r"grad\w{0,40}:? false\b",
    r"gradcheck\(.{0,400}?(?:false is not true|assert false|assertionerror $)",
)


def next_steps(guess: Guess, setup: LoggedSetup, *, maybe_training: bool) -> list[str]:
    mode = f" with `modes: [{setup.mode}]`" if setup.mode else ""
    measure = _COMPARE if setup.check == "reference" else _MEASURE.format(mode)
    return list(filter(None, [guess.step, _remedy(guess, setup), _SCAN if maybe_training else None, measure]))


def _remedy(guess: Guess, setup: LoggedSetup) -> str | None:
    if setup.check == "reference" and guess.verdict in ("precision", "inconclusive"):
        return _ROUNDING_OR_NOT  # the usual remedies are about finite differences
    if guess is UNDER_A_SCALER:
        return None
    if guess.cause is None:
        return _WITHOUT_A_CAUSE[guess.verdict]
    if guess.step and guess.cause in ("contract", "exception"):
        return None  # those remedies cover many faults, of which the step has already named the one
    if setup.mode == "forward" and (guess.verdict, guess.cause) == ("wrong-gradient", "value"):
        return _WRONG_JVP
    return entry_for(guess.verdict, guess.cause).remedy


def notes_on(log: Log) -> list[Clue]:
    """Returns what a text with no failed check holds that its reader may have taken for one."""
    notes = []
    if silent := [at for pattern in _RETURNED_FALSE if (at := first_raised(log, pattern)) is not None]:
        claim = "A check may have returned False without saying why."
        notes.append(log.clue(f"{claim} Pass raise_exception=True, on torch 0.4 or later.", silent[0]))
    elif error := log.first(r"error: \S"):
        claim = "This error says nothing about a gradient. Make the op run once, then check it."
        notes.append(log.clue(claim, error.start()))
    if (warning := first_raised(log, DTYPE_WARNING)) is not None:
        claim = "This is only a warning that an input is not float64. It does not mean that a check failed."
        notes.append(log.clue(claim, warning))
    return notes
