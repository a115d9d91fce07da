"""Reads a log, and takes off what terminals, CI systems, pytest, markdown and notebooks put around it."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from typing import BinaryIO

import webencodings

LIMIT_MIB = 256
_SNIFFED_CHARACTERS = 8192
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_BLOCK = 2**18  # bounds the temporary copies, even where the whole text is one line

_COLOUR = re.compile(r"\x1b(?:\[[0-9;:?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\(B)")
# What pasting, repr() and JSON leave of an escape character.
_SPELLED_COLOUR = re.compile(r"(?:\\u001b|\\x1b|\\033|\^\[|#x1B|[\ufffd\u241b])?\[[0-9;]{1,20}m(?!s\])")
_COLOUR_TRACE = re.compile(r"\[[0-9;]{1,20}m")
_ENTITY = re.compile(r"&(?:#\d{1,5}|#x[0-9a-fA-F]{1,4}|lt|gt|quot|apos|amp|nbsp);")
_JSON_STRING_SYNTAX = re.compile(r'\\["\\]|",?')
_NOTEBOOK = re.compile(r'\s{0,20}\{\s{0,20}"(?:cells|nbformat|metadata)"')
# U+0130 is the one character that grows in lower case, which would shift every offset after it.
_REPLACEMENTS = (
    ("\\r\\n", " "), ("\\n", " "), ("\\_", "_"), ("**", ""), ("`", ""), ("│", " "), ("\0", " "),
    ("\ufeff", ""), ("\u200b", ""), ("−", "-"), ("…", "..."), ("‘", "'"), ("’", "'"), ("\u0130", "I"),
)  # fmt: skip

_STAMP = r"""\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{2}\ [ \d]\d\ )?
    \d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?(?:\]W?)?(?:\ ?:(?=\s))?"""
_TAG = r"""\[(?:rank\ ?\d{1,5}|default\d{1,3}|gw\d{1,3}|Step\ \d{1,3}/\d{1,3})\]:?
    |\[\d{1,3},\d{1,3}\]<std(?:out|err)>:
    |\#\#\[\w{1,10}\]|\(\w{1,40}\ pid=\d{1,8}\)"""
_PREFIX = re.compile(
    rf"""(?:\s{{0,200}}(?:{_STAMP}|{_TAG}
        |[>|E](?=\s|$)|>(?=[>A-Za-z\[])     # quotes, and pytest's margin
        |={{9}}(?=\s|$)|==\d{{1,8}}==       # the sanitizers' margins
        |\d{{1,4}}:(?=\s)                   # ctest, srun
        |(?:\#{{1,4}}|//)(?=\s|$)           # output pasted as a comment
        |\#\d{{1,3}}\ \d{{1,5}}\.\d{{1,3}}(?=\s)  # docker build
        |[\w.-]{{1,40}}\ {{1,20}}\|(?=\s)   # docker compose
        |[^\t]{{1,100}}\t[^\t]{{1,100}}\t(?=\d{{4}}-)  # gh run view --log
    )){{0,8}}""",
    re.VERBOSE,
)
# A log that was flattened after it was prefixed has its prefixes inside the line.
_INNER_PREFIX = re.compile(
    rf"\ (?=[\[\dA-Z>=\#(])(?:{_STAMP}|{_TAG}|E|\#|>(?!\s{{1,80}}(?:raise|return)\ )|={{9}})(?=\s|$)",
    re.VERBOSE,
)


class UnreadableLog(Exception):
    """Says why, in words that follow the file's name."""


def read_log(stream: BinaryIO) -> str:
    data = stream.read(LIMIT_MIB * 2**20 + 1)
    if len(data) > LIMIT_MIB * 2**20:
        raise UnreadableLog(f"it is larger than {LIMIT_MIB} MiB. Pass the part around the failure")
    if data.startswith(_ARCHIVES):
        raise UnreadableLog("it is a compressed archive. Unpack it first")
    text: str = webencodings.decode(data, "utf-8")[0]
    if _is_binary(text[:_SNIFFED_CHARACTERS]):
        raise UnreadableLog("it is binary, or text in an encoding that it does not declare. Save it as UTF-8")
    return text


def _is_binary(head: str) -> bool:
    # A crashing process can leave a few stray bytes in a log that is otherwise text.
    return "\0" in head and (head.count("\0") + head.count("\ufffd")) * 10 > len(head)


def clean_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that has words, with its number, single-spaced. A very long line comes in pieces."""
    notebook = _NOTEBOOK.match(text) is not None
    newline = "\n" if "\n" in text else "\r"
    number, depth_above = 1, 0
    for block in _blocks(text):
        lines = _without_markup(block, notebook).split(newline)
        for offset, line in enumerate(lines):
            margin = prefix.end() if (prefix := _PREFIX.match(line)) else 0
            if not (words := " ".join(_INNER_PREFIX.sub("", line[margin:]).split())):
                continue
            # pytest's mark on the line that raised is a ">" more than the lines around it have.
            depth = line.count(">", 0, margin)
            marked = depth > depth_above and words.startswith(("raise ", "return "))
            depth_above = depth
            yield number + offset, "> " + words if marked else words
        number += len(lines) - 1


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _BLOCK
        if end < len(text):
            end = (text.rfind("\n", start, end) + 1) or (text.rfind(" ", start, end) + 1) or end
        yield text[start:end]
        start = end


def _without_markup(block: str, notebook: bool) -> str:
    block = _COLOUR.sub("", block)
    if _COLOUR_TRACE.search(block):
        block = _SPELLED_COLOUR.sub("", block)
    if notebook:
        block = _JSON_STRING_SYNTAX.sub(lambda found: found[0][1] if found[0][0] == "\\" else " ", block)
    block = _ENTITY.sub(lambda found: html.unescape(found[0]).replace("\n", " "), block)
    for old, new in _REPLACEMENTS:
        block = block.replace(old, new)
    return block
