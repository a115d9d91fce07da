"""The form in which a known message is written down."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradcheck_cli.explain.comparison import Comparison
from gradcheck_cli.explain.failure import Guess, Symptom
from gradcheck_cli.explain.log import Log

Reader = Callable[[Log, int, int], Comparison]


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
    needs: str | None = None  # what must stand nearby for these words to be about a gradient
    reader: Reader | None = None
    # Says no more than that something failed, so a more telling message nearby speaks for it.
    vague: bool = False
    # Is printed once for each entry or thread, so an unbroken run of them is one failure.
    in_runs: bool = False
    names_source: bool = False  # the first file and line below it are where the fault happened
