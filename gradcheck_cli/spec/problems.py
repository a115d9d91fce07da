"""What is wrong with a spec, and where."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gradcheck_cli.results.quoting import shortened
from gradcheck_cli.spec import limits

_LONGEST_MESSAGE = 500
_MOST_GATHERED = 1000  # with repeats, such as a bad default's in each op


@dataclass(frozen=True)
class Problem:
    message: str
    file: str | None = None  # None for the command line
    line: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        message = shortened(self.message, _LONGEST_MESSAGE)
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
