"""Lays text out for a terminal. It breaks lines itself, since Rich would split a long path or command."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradcheck_cli.report.text import plain, with_short_paths

MARGIN = 14  # columns left of a row's text, for its heading
_MIN_WIDTH, _MAX_WIDTH = 40, 110
_IN_ASCII = str.maketrans("●▲│└─·░▒▓█✓✗", "*^|+-.:+*#.x")


def wrap_words(line: str, width: int) -> list[str]:
    """Breaks only between words, so that paths, commands and calls can be pasted."""
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)


def print_blocks(console: Console, blocks: Iterable[Iterable[Text]]) -> None:
    """Prints the blocks with an empty line between them."""
    joined = (Text("\n").join(lines) for lines in blocks)
    console.print(Text("\n\n").join(block for block in joined if block), soft_wrap=True)


class Layout:
    """Yields lines of at most one width. Users' text comes out as text, whatever it holds."""

    def __init__(self, width: int, ascii_only: bool = False) -> None:
        self.width, self._ascii_only = min(max(width, _MIN_WIDTH), _MAX_WIDTH), ascii_only

    def drawn(self, glyphs: str) -> str:
        """Returns marks or a line of a figure, in characters that the terminal has."""
        return glyphs.translate(_IN_ASCII) if self._ascii_only else glyphs

    def prose(self, text: str, lead: str = "", style: str = "") -> Iterator[Text]:
        """Yields the text after `lead`, with its further lines indented as far."""
        for paragraph in with_short_paths(plain(text)).splitlines():
            for line in wrap_words(paragraph, self.width - len(lead)) or [""]:
                yield Text((lead + line).rstrip(), style)
                lead = " " * len(lead)

    def row(self, heading: str, text: str, bullet: str = "") -> Iterator[Text]:
        for line in self.prose(text, f"  {heading}".ljust(MARGIN) + bullet):
            line.stylize("bold", 0, MARGIN)
            yield line

    def code(self, heading: str, text: str) -> Iterator[Text]:
        """Yields the lines unbroken. A block with no heading moves left where that lets it fit."""
        lines = plain(text).splitlines()
        fits = MARGIN + max(map(cell_len, lines), default=0) <= self.width
        lead = f"  {heading}".ljust(MARGIN) if heading or fits else "    "
        for line in lines:
            yield Text.assemble((lead, "bold"), (line, "cyan")) if line else Text()
            lead = " " * len(lead)

    def table(self, labels: list[list[Text]], values: list[list[Text]], lead: str = "") -> Iterator[Text]:
        """Yields each row's labels and values in columns. Labels that do not fit get a line of their own."""
        left, right = _aligned(labels), _aligned(values)
        room = self.width - len(lead) - 2 - max(line.cell_len for line in right)
        width = min(max(line.cell_len for line in left), max(room, 2))
        for label, value in zip(left, right, strict=True):
            if label.cell_len > width:
                yield Text(lead) + label
                label = Text()
            yield Text.assemble(lead, label, " " * (width + 2 - label.cell_len), value)


def _aligned(rows: list[list[Text]]) -> list[Text]:
    """Returns each row as one line, with its cells in columns."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    lines = [
        Text("  ").join(cell + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True))
        for row in rows
    ]
    for line in lines:
        line.rstrip()
    return lines
