"""Keeps users' text as text: it can neither steer a terminal nor break a document."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from rich.console import Console

# Controls but tab and newline; what reorders or breaks a line unseen; what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def plain(text: str) -> str:
    """`text` with control and bidirectional characters spelt as Python escapes. Lines and tabs are kept."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """As `plain`, for a name or a table cell: newlines and tabs are spelt out too."""
    return plain(text).replace("\n", r"\n").replace("\t", r"\t")


def without_commands(text: str) -> str:
    """`text` for a CI log. GitHub's runner obeys `::` at the start of a line, and `##[` anywhere in it."""
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1\\x3a", text).replace("##[", r"##\x5b")


def log_line(text: str) -> str:
    """As `one_line`, for a line that is printed outside the report."""
    return without_commands(one_line(text))


def with_short_paths(text: str) -> str:
    """Paths under the working directory become relative to it."""
    with suppress(OSError):  # the directory may be gone
        return re.sub(rf"(?<![^\s(]){re.escape(str(Path.cwd()) + os.sep)}(?=\S)", "", text)
    return text


def silence(descriptor: int) -> None:
    """Sends a stream nowhere once its reader has left, or each later write and flush would raise."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # Rich would exit with 1, which means a defect
        silence(self.file.fileno())


def make_console(stderr: bool = False) -> Console:
    """A console that interprets nothing, escapes what it cannot encode and outlives a closed pipe."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
