"""Copies this package's own definitions into a script, so that it draws and calls as the probes do."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@dataclass
class _Module:
    definitions: dict[str, tuple[str, set[str]]] = field(default_factory=dict)  # source, and names used
    imports: dict[str, tuple[str | None, ast.alias]] = field(default_factory=dict)  # from where, and what


def script_parts_of_checks() -> list[str]:
    files = sorted(_PACKAGE.glob("checks/**/script_parts.py"))
    return [".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in files]


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _free_names(node: ast.stmt) -> set[str]:
    """Returns the names that a definition uses and does not bind itself."""
    bound = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
    bound |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names_in(node) - bound


@functools.cache
def _read(module: str) -> _Module:
    """Returns a module's definitions and imports. It is parsed, since importing would bring in torch."""
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    lines, found = text.splitlines(), _Module()
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                bound = alias.asname or alias.name.partition(".")[0]
                found.imports[bound] = getattr(node, "module", None), alias
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.definitions[name] = "\n".join(lines[start - 1 : node.end_lineno]), _free_names(node)
    return found


class Borrowed:
    """Collects definitions with all that they use, each after what it needs."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._imports: dict[str | None, set[str]] = {}
        self._owners: dict[str, str] = {}

    def take(self, module: str, names: Iterable[str]) -> None:
        """Adds these names from a module. Those that it does not know, such as builtins, are skipped."""
        source = _read(module)
        for name in sorted(names):
            if name in source.definitions:
                self._define(module, name)
            elif name in source.imports:
                origin, alias = source.imports[name]
                if origin and origin.startswith(f"{_PACKAGE.name}."):
                    self.take(origin, [alias.name])
                else:
                    self._imports.setdefault(origin, set()).add(ast.unparse(alias))

    def _define(self, module: str, name: str) -> None:
        if name in self._owners:
            assert self._owners[name] == module, f"{name} is defined in {module} and {self._owners[name]}"
            return
        self._owners[name] = module
        text, used = _read(module).definitions[name]
        self.take(module, used)
        self.definitions.append(text)

    def imports(self) -> str:
        statements = [(name, f"import {name}") for name in sorted(self._imports.get(None, ()))]
        statements += sorted(
            (origin, f"from {origin} import {', '.join(sorted(names))}")
            for origin, names in self._imports.items()
            if origin
        )
        groups: dict[bool, list[str]] = {True: [], False: []}
        for module, statement in statements:
            groups[module.partition(".")[0] in sys.stdlib_module_names].append(statement)
        return "\n\n".join(["from __future__ import annotations", *map("\n".join, groups.values())])
