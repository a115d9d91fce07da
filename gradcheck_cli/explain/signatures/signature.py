"""The form in which a known message is written down."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradcheck_cli.explain.checkers import Comparison
from gradcheck_cli.explain.failure import Guess, Interpretation, LoggedSetup, Symptom
from gradcheck_cli.explain.log import Log

Reader = Callable[[Log, int, int], Comparison]
# Takes where the failure's own text begins, where its message does, and where the next failure does.
Interpreter = Callable[[Log, int, int, int, LoggedSetup], Interpretation | None]


@dataclass(frozen=True, eq=False)
class Signature:
    """One kind of failure and its wordings.

    Patterns search `Log.words`. Each begins with plain words and has only bounded repeats, which keeps
    the search linear. The groups `output` and `input` give the indices.
    """

    symptom: Symptom
    summary: str
    patterns: tuple[str, ...]
    guess: Guess  # what the words alone suggest
    # Pieces of the message, and statements that raise it: they count only where the message is cut off.
    traces: tuple[str, ...] = ()
    bodies: tuple[str, ...] = ()  # later parts of the message, which people paste without its opening
    needs: str | None = None  # what must stand nearby for these words to be about a gradient
    reader: Reader | None = None  # of numbers that compare a derivative with finite differences
    interpreter: Interpreter | None = None  # of any other details
    # Says no more than that something failed, so a more telling message nearby speaks for it.
    vague: bool = False
    # Is printed once for each entry or thread, so an unbroken run of them is one failure.
    in_runs: bool = False
    names_source: bool = False  # the first file and line below it are where the fault happened
    against_reference: bool = False  # the test compares two implementations
    mode: str | None = None  # the entry of a spec's `modes` that tries the same thing


def refusal(summary: str, reason: str, step: str, *patterns: str, mode: str | None = None) -> Signature:
    """Returns the signature of an error that names its own cause, and leaves the gradient unjudged."""
    guess = Guess("error", "exception", "medium", f"{reason} No gradient was checked.", step=step)
    return Signature("backward-contract", summary, patterns, guess, mode=mode)


def breach(summary: str, reason: str, step: str, *patterns: str, mode: str | None = None) -> Signature:
    """Returns the signature of an error that names a rule of autograd's which the op breaks."""
    guess = Guess("wrong-gradient", "contract", "medium", reason, ("error",), step)
    return Signature("backward-contract", summary, patterns, guess, mode=mode)
