"""YAML to plain values that remember their lines.

Values are built from the parser's events, so a file past a limit is refused before it is expanded.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from gradcheck_cli.results.quoting import show
from gradcheck_cli.spec import limits
from gradcheck_cli.spec.problems import Problem, SpecError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_IMPLIED_TAGS = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null", "seq", "map"))
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"[-+]?0(x(_?[0-9a-f])+|o(_?[0-7])+|b(_?[01])+)", re.IGNORECASE)
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?", re.IGNORECASE)
_NON_FINITE = re.compile(r"[-+]?\.?(inf|nan)", re.IGNORECASE)
_LONGEST_NUMBER = 400


@dataclass(frozen=True)
class Node:
    """One value of a spec. Its children are Nodes too."""

    content: Any  # a scalar, a list of Nodes or a dict of Nodes
    file: str
    line: int  # of its key, where it has one
    text: str = ""  # a scalar as it was typed
    quoted: bool = False
    size: int = 1
    depth: int = 0
    characters: int = 0  # of all its keys and scalars

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {key: child.plain() for key, child in self.content.items()}
        if isinstance(self.content, list):
            return [child.plain() for child in self.content]
        return self.content

    def children(self) -> list[Node]:
        if isinstance(self.content, dict):
            return list(self.content.values())
        return self.content if isinstance(self.content, list) else []

    def at(self, *path: str | int) -> Node:
        """Returns the node at the end of the path, or the last one on the way there."""
        node = self
        for step in path:
            if isinstance(node.content, dict):
                node = node.content.get(step, node)
            elif isinstance(node.content, list) and isinstance(step, int) and step < len(node.content):
                node = node.content[step]
        return node

    def problem(self, message: str) -> Problem:
        return Problem(message, self.file, self.line)


def read_document(path: Path, problems: list[Problem]) -> Node | None:
    """Returns the file's root, or None if it cannot be read to its end."""
    file = str(path)
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
        if len(data) > limits.FILE_BYTES:
            raise SpecError(
                [Problem(f"the file is larger than the limit of {limits.FILE_BYTES:,} bytes", file)]
            )
        return _Builder(file, yaml.parse(data, _LOADER), problems).root()
    except OSError as error:
        problems.append(Problem(f"cannot read the spec: {error.strerror}", file))
    except yaml.MarkedYAMLError as error:
        problems.append(_syntax_problem(error, file, data))
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problems.append(Problem(f"not readable as text ({error.reason}); save the file as UTF-8", file, line))
    except SpecError as error:
        problems.extend(error.problems)
    return None


def read_scalar(text: str) -> Any:
    """Reads an unquoted value as in Python. PyYAML would make 1e-3 text, 010 eight and 1:30 ninety."""
    if text in _NULLS:
        return None
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text.lower(), text)


def _syntax_problem(error: yaml.MarkedYAMLError, file: str, data: bytes) -> Problem:
    lines = [*data.decode("utf-8-sig", "replace").splitlines(), ""]
    marks = [min(mark.line, len(lines) - 1) for mark in (error.context_mark, error.problem_mark) if mark]
    first, last = (marks[0], marks[-1]) if marks else (0, 0)
    message = f"not valid YAML: {error.problem}"
    if lines[last].strip():
        message += f", in {show(lines[last].strip(' '))}"
    if first != last:
        message += f" ({error.context} that starts on line {first + 1}: {show(lines[first].strip(' '))})"
    if lines[last].lstrip(" ").startswith("\t"):
        message += "; indent with spaces, not tabs"
    elif lines[last].lstrip().startswith("```"):
        message += "; take out the Markdown fence"
    elif odd := [at for at in (first, last, max(first - 1, 0)) if "\xa0" in lines[at]]:
        message += f"; line {odd[0] + 1} has a no-break space (\\xa0), so type a plain one"
    return Problem(message, file, last + 1)


@dataclass
class _Builder:
    file: str
    events: Iterator[Any]
    problems: list[Problem]
    anchors: dict[str, Node] = field(default_factory=dict)
    values: int = 0
    characters: int = 0
    aliases: int = 0

    def root(self) -> Node:
        root = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self.events), depth=0)
                if root is None or root.content is None:
                    root = node
                elif node.content is not None:
                    self._refuse(event, "a spec is one YAML document; remove this '---'")
        return root or Node(None, self.file, 1)

    def _refuse(self, event: Any, message: str) -> NoReturn:
        raise SpecError([Problem(message, self.file, event.start_mark.line + 1)])

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if self.characters > limits.CHARACTERS:
            message = f"the spec passes the limit of {limits.CHARACTERS:,} characters, aliases expanded"
            self._refuse(event, message)
        if self.values > limits.VALUES:
            self._refuse(event, f"the spec passes the limit of {limits.VALUES:,} values, aliases expanded")
        if depth > limits.NESTING:
            self._refuse(event, f"the spec passes the nesting limit of {limits.NESTING} levels")

    def _node(self, event: Any, depth: int, line: int | None = None) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        before = self.characters
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if event.tag not in (None, *_TEXT_TAGS, *_IMPLIED_TAGS):
            self._refuse(event, f"the YAML tag {show(event.tag)} is not supported; write a plain value")
        line = line or event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag in _TEXT_TAGS or (bool(event.style) and event.tag is None)
            value = event.value if quoted else read_scalar(event.value)
            node = Node(value, self.file, line, event.value, quoted, characters=len(event.value))
        else:
            content: Any
            if isinstance(event, yaml.SequenceStartEvent):
                content = children = [self._node(item, depth + 1) for item in self._members()]
            else:
                content = self._mapping(depth + 1)
                children = list(content.values())
            size = 1 + sum(child.size for child in children)
            height = 1 + max((child.depth for child in children), default=0)
            node = Node(
                content, self.file, line, size=size, depth=height, characters=self.characters - before
            )
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any, depth: int) -> Node:
        self.aliases += 1
        if self.aliases > limits.ALIASES:
            self._refuse(event, f"the spec passes the limit of {limits.ALIASES:,} aliases")
        if event.anchor not in self.anchors:
            self._refuse(event, f"the alias *{event.anchor} names no anchor that ends above it")
        node = self.anchors[event.anchor]
        self._count(event, node.size, node.characters, depth + node.depth)
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        own_lines: dict[str, int] = {}
        for event in self._members():
            key = self._node(event, depth)
            value = self._node(next(self.events), depth, key.line)
            if isinstance(key.content, dict | list):
                self.problems.append(key.problem("a key must be a name, not a list or a mapping"))
            elif key.text == "<<" and not key.quoted:
                self._merge(value, entries)
            elif key.text in own_lines:
                first = own_lines[key.text]
                self.problems.append(key.problem(f"duplicate key {show(key.text)}, first on line {first}"))
            else:
                own_lines[key.text] = key.line
                entries[key.text] = value
        return entries

    def _merge(self, value: Node, entries: dict[str, Node]) -> None:
        for merged in value.content if isinstance(value.content, list) else [value]:
            if not isinstance(merged.content, dict):
                self.problems.append(
                    value.problem("'<<' merges a mapping or a list of them, as in <<: *base")
                )
                continue
            for name, child in merged.content.items():
                entries.setdefault(name, child)
