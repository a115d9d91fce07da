"""A log as one stream of words, so that nothing depends on where its lines were broken."""

from __future__ import annotations

import io
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache

from gradcheck_cli.explain.failure import Clue, Quote
from gradcheck_cli.explain.reading import clean_lines

_QUOTE_LENGTH = 200
_BLOCK = 2**18
_LITERAL_START = re.compile(r"(?:[\w :,'@=/#!<>-](?![?*+{]))+")


class Log:
    """A cleaned log. Patterns search `words`: lower case, single-spaced and without line breaks."""

    def __init__(self, text: str) -> None:
        self._starts = array("q")
        self._numbers = array("q")
        stream = io.StringIO()
        for number, line in clean_lines(text):
            self._starts.append(stream.tell())
            self._numbers.append(number)
            stream.write(line + " ")
        self._cased = stream.getvalue()
        stream.close()
        self.words = self._cased.lower()
        self._vocabulary = _plain_words(self.words)

    def find(self, pattern: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
        """Yields matches of a pattern that begins with plain words, which str.find seeks faster than re."""
        literal = _literal_start(pattern)
        # Most patterns hold a word that the log lacks, which spares a pass over all of it.
        if any(word.isalpha() and word not in self._vocabulary for word in literal.split(" ")[1:-1]):
            return
        position = self.words.find(literal, max(start, 0), end)
        while position >= 0:
            found = re.compile(pattern).match(self.words, position)
            if found:
                yield found
            position = self.words.find(literal, found.end() if found else position + 1, end)

    def first(self, pattern: str, start: int = 0, end: int | None = None) -> re.Match[str] | None:
        return next(self.find(pattern, start, end), None)

    def search(self, pattern: str, start: int, end: int) -> re.Match[str] | None:
        """Returns the first match of any pattern, within a short stretch."""
        return re.compile(pattern).search(self.words, max(start, 0), end)

    def search_all(self, pattern: str, start: int, end: int) -> list[re.Match[str]]:
        return list(re.compile(pattern).finditer(self.words, max(start, 0), end))

    def as_written(self, start: int, end: int) -> str:
        return self._cased[start:end]

    def quote(self, position: int) -> Quote:
        """Returns the line at this position; of a long one, the part from about there."""
        index = bisect_right(self._starts, position) - 1
        start = self._starts[index]
        end = (self._starts[index + 1] if index + 1 < len(self._starts) else len(self.words)) - 1
        cut = start
        if end - start > _QUOTE_LENGTH and position - start > _QUOTE_LENGTH // 3:
            cut = self.words.find(" ", position - 30, position) + 1 or position
        stop = min(end, cut + _QUOTE_LENGTH)
        text = ("… " if cut > start else "") + self._cased[cut:stop] + (" …" if stop < end else "")
        return Quote(self._numbers[index], text)

    def clue(self, claim: str, *positions: int) -> Clue:
        return Clue(claim, tuple(dict.fromkeys(self.quote(position) for position in positions)))


def _plain_words(words: str) -> set[str]:
    found: set[str] = set()
    start = 0
    while start < len(words):
        end = words.find(" ", start + _BLOCK) + 1 or len(words)
        found.update(filter(str.isalpha, words[start:end].split(" ")))
        start = end
    return found


@cache
def _literal_start(pattern: str) -> str:
    literal = _LITERAL_START.match(pattern)
    if literal is None:
        raise ValueError(f"{pattern!r} does not begin with plain words")
    return literal[0]
