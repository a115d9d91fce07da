"""Lays text out for a terminal. It breaks lines itself, since Rich would split a long path or command."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradcheck_cli.report.text import plain, with_short_paths

MARGIN = " " * 14  # left of a row's text, for its heading
_MIN_WIDTH, _MAX_WIDTH = 40, 110


def wrap_words(line: str, width: int, hanging: str = "") -> list[str]:
    """Breaks only between words, so that paths, commands and calls can be pasted."""
    return textwrap.wrap(
        line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )


def print_blocks(console: Console, blocks: Iterable[Iterable[Text]]) -> None:
    """Prints the blocks with an empty line between them."""
    joined = (Text("\n").join(lines) for lines in blocks)
    console.print(Text("\n\n").join(block for block in joined if block), soft_wrap=True)


class Layout:
    """Yields lines of at most one width. Users' text comes out as text, whatever it holds."""

    def __init__(self, width: int) -> None:
        self.width = min(max(width, _MIN_WIDTH), _MAX_WIDTH)

    def prose(self, text: str, lead: str = "", style: str = "") -> Iterator[Text]:
        """Yields the text after `lead`, with its further lines indented as far."""
        indent = " " * len(lead)
        for paragraph in with_short_paths(plain(text)).splitlines():
            for line in wrap_words(paragraph, self.width - len(lead)) or [""]:
                yield Text((lead + line).rstrip(), style)
                lead = indent

    def row(self, heading: str, text: str, bullet: str = "") -> Iterator[Text]:
        for line in self.prose(text, _with_margin(heading) + bullet):
            line.stylize("bold", 0, len(MARGIN))
            yield line

    def code(self, heading: str, text: str) -> Iterator[Text]:
        """Yields the lines unbroken. A block with no heading moves left where that lets it fit."""
        lines = plain(text).splitlines()
        fits = len(MARGIN) + max(map(cell_len, lines), default=0) <= self.width
        lead = _with_margin(heading) if heading or fits else "    "
        for line in lines:
            yield Text.assemble((lead, "bold"), (line, "cyan")) if line else Text()
            lead = " " * len(lead)

    def table(self, rows: list[list[Text]], lead: str = "") -> Iterator[Text]:
        """Yields aligned columns. Where they do not fit, the long first cells get lines of their own."""
        first_width, *widths = _column_widths(rows)
        first_width = min(first_width, max(self.width - len(lead) - sum(width + 2 for width in widths), 2))
        for first, *rest in rows:
            if first.cell_len > first_width:
                yield Text(lead) + first
                first = Text()
            yield Text(lead) + _padded([first, *rest], [first_width, *widths])


def aligned(rows: list[list[Text]]) -> list[Text]:
    """Returns each row as one line, with its cells in columns."""
    widths = _column_widths(rows)
    return [_padded(row, widths) for row in rows]


def _column_widths(rows: list[list[Text]]) -> list[int]:
    return [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]


def _padded(row: list[Text], widths: list[int]) -> Text:
    line = Text("  ").join(
        cell + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True)
    )
    line.rstrip()
    return line


def _with_margin(heading: str) -> str:
    return f"  {heading}".ljust(len(MARGIN))
