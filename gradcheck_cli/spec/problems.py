"""What is wrong with a spec, and how to say so."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from gradcheck_cli.spec import limits

_LONGEST_QUOTE = 80
_LONGEST_MESSAGE = 500
_MOST_GATHERED = 1000  # with repeats, such as a bad default's in each op
_MOST_LISTED = 12


@dataclass(frozen=True)
class Problem:
    message: str
    file: str | None = None  # None for the command line
    line: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        message = _shortened(self.message, _LONGEST_MESSAGE)
        text = f"{place}: {message}" if place else message
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class TooManyProblems(Exception):
    """Reading on would only take time."""


class Problems(list[Problem]):
    """Gathers problems, and raises TooManyProblems once there are more than a refusal lists."""

    def append(self, problem: Problem) -> None:
        super().append(problem)
        if len(self) > _MOST_GATHERED or len(set(self)) > limits.PROBLEMS:
            raise TooManyProblems


class SpecError(Exception):
    """The problems of every file in reading order, as far as the limit."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        distinct = list(dict.fromkeys(problems))
        if len(distinct) > limits.PROBLEMS:
            distinct[limits.PROBLEMS :] = [Problem("there are more problems; fix these first")]
        self.problems = tuple(distinct)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def show(value: object) -> str:
    """Returns a user's value, short enough to stand in a message."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return _shortened(repr(value), _LONGEST_QUOTE)


def _shortened(text: str, length: int) -> str:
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
