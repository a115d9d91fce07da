"""What to do next. Remedies are the catalog's; only a verdict without a cause needs words of its own."""

from __future__ import annotations

from gradcheck_cli.catalog import entry_for
from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.model import Verdict

_MEASURE = (
    "Measure it: add --spec op.yaml to get a starter spec, put in your op, and `gradcheck-doctor run` it."
)
# An experiment that tells the verdict's causes apart.
_WITHOUT_A_CAUSE: dict[Verdict, str] = {
    "precision": "Repeat the check in float64 with eps=1e-6. If it still fails, suspect the backward. "
    "A looser atol only hides real errors.",
    "nondeterminism": "Run the backward twice on the same inputs and subtract. A difference near rounding "
    "is harmless: pass a nondet_tol just above it, about 1e-12 in float64. A larger one is a bug.",
    "inconclusive": "Repeat the check in float64 on small, seeded inputs, and keep all its output.",
}


def next_steps(guess: Guess) -> list[str]:
    steps = [guess.step] if guess.step else []
    if guess.cause is None:
        steps.append(_WITHOUT_A_CAUSE[guess.verdict])
    elif not (guess.step and guess.cause in ("contract", "exception")):
        # Those two remedies cover many faults, of which the step has already named the one.
        steps.append(entry_for(guess.verdict, guess.cause).remedy)
    return [*steps, _MEASURE]
