"""A variation on an op's inputs that `explore` tries, and the one word that names it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from gradcheck_cli.results.model import Params

CASE = "@case"  # its key among the params; no param of the user's can have that name
LARGE_INDEX = "large-index"
OF_ONE_INPUT = {
    "zeros": "every third entry of {} is zero",
    "zero-row": "the first row of {} is zero",
    "ties": "the entries of {} are equal in pairs",
    "large": "{} is scaled up to 128",
    "masked-start": "the first half of a row of {} is -inf",
    "masked-end": "the second half of a row of {} is -inf",
    "masked-row": "a whole row of {} is masked",
    "true-row": "a whole row of {} is True",
    "ignored": "every third label in {} is -100",
    "all-ignored": "every label in {} is -100",
    "frequent": "a few values make up most of {}, as with words in a text",
    "frozen": "{} does not require grad",
}
_RESIZE = r"(\d+)(?:@(-\d+))?=([1-9]\d*)"
_SUBJECTS = {
    **dict.fromkeys(("size", "shape"), rf"{_RESIZE}(,{_RESIZE})*"),
    **dict.fromkeys(OF_ONE_INPUT, r".+"),
    "config": r"\d+(@.+)?",
    LARGE_INDEX: "",
}


class Resize(NamedTuple):
    old: int
    new: int
    axis: int | None = None  # counted from the last; None for every axis of that length

    def __str__(self) -> str:
        return f"{self.old}{'' if self.axis is None else f'@{self.axis}'}={self.new}"

    def in_words(self) -> str:
        axis = "" if self.axis is None else f" of axis {self.axis}"
        return f"the size {self.old}{axis} is changed to {self.new}"


@dataclass(frozen=True)
class Case:
    """`size` changes tensors and the plain numbers that equal their sizes, and `shape` the tensors alone.

    Most other kinds name an input. `frequent` may add a size to that, as in frequent:index,32=256.
    """

    kind: str
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.subject}" if self.subject else self.kind

    @classmethod
    def parse(cls, text: str) -> Case:
        kind, _, subject = text.strip().partition(":")
        if not re.fullmatch(_SUBJECTS.get(kind, "(?!)"), subject):
            raise ValueError(f"{text[:80]!r} is not a case; copy one from a report, such as size:256=255")
        return cls(kind, subject)

    @classmethod
    def among(cls, params: Params) -> Case | None:
        return cls.parse(params[CASE]) if CASE in params else None

    @classmethod
    def resizing(cls, kind: str, resizes: list[Resize]) -> Case:
        return cls(kind, ",".join(map(str, resizes)))

    @property
    def resizes(self) -> list[Resize]:
        found = re.findall(_RESIZE, self.subject) if self.kind in ("size", "shape", "frequent") else ()
        return [Resize(int(old), int(new), int(axis) if axis else None) for old, axis, new in found]

    @property
    def input(self) -> str | None:
        """The name of the input that gets hard values, or is frozen."""
        return re.sub(rf",{_RESIZE}$", "", self.subject) if self.kind in OF_ONE_INPUT else None

    def in_words(self) -> str:
        """Returns a clause such as "the size 256 is changed to 255"."""
        if self.kind == LARGE_INDEX:
            return "the inputs are made very large by repeating them"
        if self.kind == "config":
            index, _, kernel = self.subject.partition("@")
            return f"{kernel or 'each Triton kernel'} takes its autotune config number {index}"
        values = [OF_ONE_INPUT[self.kind].format(self.input)] if self.input else []
        return " and ".join([*(each.in_words() for each in self.resizes), *values])


def without_case(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != CASE}
