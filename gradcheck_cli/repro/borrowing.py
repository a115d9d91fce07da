"""Replaces a script's imports from this package by the definitions themselves, so that it stands alone.

The package is parsed, since importing it would bring in torch.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

Import = tuple[str | None, ast.alias]  # from where, and what


@dataclass
class _Module:
    lines: list[str]
    definitions: dict[str, ast.stmt] = field(default_factory=dict)
    imports: dict[str, Import] = field(default_factory=dict)


def imports_in(statement: ast.stmt) -> dict[str, Import]:
    """Returns an import statement's parts by the names that they bind."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return {}
    origin = getattr(statement, "module", None)
    return {alias.asname or alias.name.partition(".")[0]: (origin, alias) for alias in statement.names}


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a node and all that it holds, apart from annotations."""
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in ("annotation", "returns"):
                yield from _evaluated(child)


@functools.cache
def free_names(node: ast.AST) -> frozenset[str]:
    """Returns the names that the code reads, leaving out those that a function in it binds for itself."""
    if isinstance(node, ast.Module | ast.ClassDef):
        return frozenset().union(*map(free_names, ast.iter_child_nodes(node)))
    names = [each for each in _evaluated(node) if isinstance(each, ast.Name)]
    bound = {each.arg for each in _evaluated(node) if isinstance(each, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return frozenset(name.id for name in names) - bound


@functools.cache
def _attributes_in(node: ast.AST) -> frozenset[str]:
    return frozenset(each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute))


@functools.cache
def _read(module: str) -> _Module:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    found = _Module(text.splitlines())
    for node in ast.parse(text).body:
        found.imports |= imports_in(node)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found.definitions |= {each.id: node for each in ast.walk(target) if isinstance(each, ast.Name)}
    return found


def _span(node: ast.stmt) -> range:
    start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(start - 1, node.end_lineno or start)


class Borrowed:
    """Collects definitions with all that they use, each after what it needs.

    A class with no base keeps only the methods in `attributes`. A name that is taken gets a number.
    """

    def __init__(self, taken: Set[str], attributes: Set[str]) -> None:
        self.definitions: list[str] = []
        self.imports: set[tuple[str | None, str]] = set()
        self.attributes = set(attributes)  # grows by those that the definitions name
        self._taken = set(taken)
        self._names: dict[tuple[str, str], str] = {}

    def add(self, origin: str | None, alias: ast.alias) -> str:
        """Adds what an import names, and returns its name in the script."""
        if origin and origin.startswith(f"{_PACKAGE.name}."):
            return self._take(origin, alias.name)
        self.imports.add((origin, ast.unparse(alias)))
        return alias.asname or alias.name.partition(".")[0]

    def _take(self, module: str, name: str) -> str:
        source = _read(module)
        if name not in source.definitions:
            return self.add(*source.imports[name]) if name in source.imports else name
        if (module, name) not in self._names:
            node = source.definitions[name]
            own = [each for each, other in source.definitions.items() if other is node]
            for each in own:
                self._names[module, each] = f"{each}_{len(self._names)}" if each in self._taken else each
                self._taken.add(each)
            unused = self._unused_methods(node)
            kept = [each for each in ast.iter_child_nodes(node) if each not in unused] if unused else [node]
            self.attributes.update(*map(_attributes_in, kept))
            dropped = {at for method in unused for at in _span(method)}
            text = "\n".join(source.lines[at] for at in _span(node) if at not in dropped)
            for used in sorted(set(own).union(*map(free_names, kept))):
                if (new := self._take(module, used)) != used:
                    text = re.sub(rf"(?<![\w.]){used}\b", new, text)
            self.definitions.append(text)
        return self._names[module, name]

    def _unused_methods(self, node: ast.stmt) -> list[ast.FunctionDef]:
        members = node.body if isinstance(node, ast.ClassDef) and not node.bases else []
        methods = (each for each in members if isinstance(each, ast.FunctionDef))
        return [each for each in methods if not (each.name in self.attributes or each.name.endswith("__"))]


def borrow(imports: dict[str, Import], code: str) -> Borrowed:
    """Returns what these imports of the code need."""
    tree = ast.parse(code)
    own = {
        each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    }
    own |= {each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    attributes: Set[str] = _attributes_in(tree)
    while True:
        borrowed = Borrowed(own, attributes)
        renamed = {name: borrowed.add(*each) for name, each in imports.items()}
        borrowed.definitions += [f"{name} = {new}" for name, new in renamed.items() if name != new]
        if borrowed.attributes == attributes:
            return borrowed
        attributes = borrowed.attributes
