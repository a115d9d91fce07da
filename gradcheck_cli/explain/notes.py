"""Says what a text without a gradient-check failure holds that its reader may have taken for one."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Clue
from gradcheck_cli.explain.judging import find_dtype_warning
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mentions import Usage, usage_of

_SILENT = (
    "A check may have returned False without saying why. Pass raise_exception=True, on torch 0.4 or later."
)
_NOTES = (
    (r"gradcheck\(.{0,400}?(?:false is not true|assert false|assertionerror $)", _SILENT),
    (r"grad\w{0,40}:? false\b", _SILENT),
)
_EXCEPTION = r"error: \S"


def notes_on(log: Log) -> list[Clue]:
    notes = {}
    for pattern, claim in _NOTES:
        found = log.first(pattern)
        if found and usage_of(log.words, *found.span()) is Usage.RAISED:
            notes[claim] = log.clue(claim, found.start())
    if not notes and (error := log.first(_EXCEPTION)):
        claim = "This error is no verdict on a gradient. Make the op run once, then check it."
        notes[claim] = log.clue(claim, error.start())
    if (warning := find_dtype_warning(log)) is not None:
        claim = "This is only a warning that an input is not float64. It does not mean that a check failed."
        notes[claim] = log.clue(claim, warning)
    return list(notes.values())
