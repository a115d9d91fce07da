"""Reads the text of a failed gradient check and says what probably caused it. Imports no torch.

`reading` cleans the text, and `sightings` finds the messages of `signatures` in it. `context` and `checkers`
read the setup and the numbers, `judging` and `numbers` weigh them, `kernel_tests` does so for comparisons
with a reference, and `ranking` orders the failures.
"""

from __future__ import annotations

from gradcheck_cli.explain.advice import notes_on
from gradcheck_cli.explain.failure import Clue, Explanation, LoggedFailure
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.ranking import in_order_of_blame, rank_failures

__all__ = ["Clue", "Explanation", "LoggedFailure", "explain_log", "explain_text", "in_order_of_blame"]


def explain_text(text: str) -> list[LoggedFailure]:
    """Returns each distinct failure in the text, the likeliest root cause first."""
    return rank_failures(Log(text))


def explain_log(text: str) -> Explanation:
    """Returns the failures, or for a text that holds none, what it holds in their place."""
    log = Log(text)
    failures = rank_failures(log)
    return Explanation(failures, [] if failures else notes_on(log))
