"""Replaces a script's imports from this package by the definitions themselves, so that it stands alone.

The package is parsed, since importing it would bring in torch.
"""

from __future__ import annotations

import ast
import functools
import re
import symtable
from collections.abc import Iterator, Set
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def globals_read(code: str) -> frozenset[str]:
    """Returns the global names that the code reads, outside its annotations."""

    def read_in(scope: symtable.SymbolTable) -> Iterator[str]:
        yield from (s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced())
        for inner in scope.get_children():
            yield from read_in(inner)

    return frozenset(read_in(symtable.symtable(f"from __future__ import annotations\n{code}", "", "exec")))


class _Source:
    """A module's imports and top-level definitions, by the names that they bind."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        self.imports: dict[str, tuple[str | None, ast.alias]] = {}  # from where, and what
        self.definitions: dict[str, ast.stmt] = {}
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                origin = getattr(node, "module", None)
                self.imports |= {a.asname or a.name.partition(".")[0]: (origin, a) for a in node.names}
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.definitions[node.name] = node
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                self.definitions |= {each.id: node for each in ast.walk(target) if isinstance(each, ast.Name)}

    def text_of(self, node: ast.stmt, attributes: Set[str]) -> str:
        """Returns a definition. A class with no base keeps only the methods that are among `attributes`."""
        lines = _line_numbers(node)
        for member in node.body if isinstance(node, ast.ClassDef) and not node.bases else []:
            if isinstance(member, ast.FunctionDef) and member.name not in attributes:
                lines -= set() if member.name.endswith("__") else _line_numbers(member)
        return "\n".join(self._lines[number - 1] for number in sorted(lines))


def _line_numbers(node: ast.stmt) -> set[int]:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return set(range(first, (node.end_lineno or first) + 1))


@functools.cache
def _source_of(module: str) -> _Source:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    return _Source((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8"))


class _Copier:
    """Copies definitions with all that they use, each after what it needs. A taken name gets a number."""

    def __init__(self, taken: Set[str], attributes: Set[str]) -> None:
        self.imports: set[str] = set()  # the statements for what is not this package's
        self.definitions: list[str] = []
        self._taken, self._attributes = set(taken), attributes
        self._names: dict[tuple[_Source, str], str] = {}

    def provide(self, source: _Source, name: str) -> str:
        """Makes a module's global available to the script, and returns its name there."""
        if name in source.imports:
            origin, alias = source.imports[name]
            if origin and origin.startswith(f"{_PACKAGE.name}."):
                return self.provide(_source_of(origin), alias.name)
            self.imports.add(
                ast.unparse(ast.ImportFrom(origin, [alias], 0) if origin else ast.Import([alias]))
            )
        elif name in source.definitions and (source, name) not in self._names:
            self._copy(source, source.definitions[name])
        return self._names.get((source, name), name)

    def _copy(self, source: _Source, node: ast.stmt) -> None:
        bound = {name for name, other in source.definitions.items() if other is node}
        for name in bound:
            self._names[source, name] = f"{name}_{len(self._names)}" if name in self._taken else name
            self._taken.add(name)
        text = source.text_of(node, self._attributes)
        for name in sorted(bound | globals_read(text)):
            text = re.sub(rf"(?<![\w.]){name}\b", self.provide(source, name), text)
        self.definitions.append(text)


def borrow(imports: str, code: str) -> tuple[list[str], str]:
    """Returns the import statements that the code needs, and the definitions that replace this package's."""
    script, helpers = _Source(imports), ""
    stored = (node for node in ast.walk(ast.parse(code)) if isinstance(getattr(node, "ctx", None), ast.Store))
    taken = {*map(ast.unparse, stored), *_Source(code).definitions}
    while True:  # until no method that was copied calls one that was not
        copier = _Copier(taken, attributes=set(re.findall(r"\.(\w+)", code + helpers)))
        names = {name: copier.provide(script, name) for name in script.imports if name in globals_read(code)}
        aliases = [f"{name} = {copied}" for name, copied in names.items() if name != copied]
        earlier, helpers = helpers, "\n\n".join([*copier.definitions, *aliases])
        if helpers == earlier:
            return sorted(copier.imports, key=lambda line: (line.startswith("from"), line)), helpers
