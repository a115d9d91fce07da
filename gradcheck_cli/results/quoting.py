"""Gives a user's own words back: in a message, with what was probably meant, or in a command to paste."""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Iterable

_LONGEST_QUOTE = 80
_MOST_LISTED = 12


def show(value: object) -> str:
    """Returns a user's value, short enough to stand in a message."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return shortened(repr(value), _LONGEST_QUOTE)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggestion(word: str, choices: Iterable[str], meant: str | None = None) -> str:
    """Returns the end of a message: the choice that was probably meant, or all of them if they are few."""
    names = list(choices)
    if meant := meant or closest(word, names):
        return f"; did you mean {meant!r}?"
    return f"; choose from {', '.join(names)}" if 0 < len(names) <= _MOST_LISTED else ""


def unknown(kind: str, word: object, choices: Iterable[str], meant: str | None = None) -> str:
    return f"unknown {kind} {show(word)}{suggestion(str(word), choices, meant)}"


def shell_command(*words: str) -> str:
    """Returns the line that a shell splits into these words."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A control character survives neither the report nor the clipboard, but $'\x1b' does.
    escaped = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\x{b:02x}" for b in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(escaped)}'"
