"""Finds where a target is defined by reading its file, without running it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from gradcheck_cli.results.quoting import suggestion
from gradcheck_cli.spec.sources import OPERATORS, Symbol

Function = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class SpecParameter:
    name: str
    annotation: str  # as written; empty if there is none
    default: ast.expr | None
    keyword_only: bool


@dataclass(frozen=True)
class Definition:
    parameters: list[SpecParameter]  # without self or ctx
    code: list[ast.AST]  # the function or its class, and what that uses from the same file
    constructor: list[SpecParameter] | None = None  # for a class that has to be built


def find_definition(symbol: Symbol) -> Definition | None:
    """Returns the target's parameters and code, or None where only running it would tell.

    Raises ValueError where the target is surely missing.
    """
    if symbol.origin is None or symbol.attribute.startswith(OPERATORS):
        return None
    file = symbol.origin if isinstance(symbol.origin, Path) else _module_file(symbol.origin)
    if file is None or file.suffix != ".py":
        return None
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except SyntaxError as error:
        raise ValueError(f"{file.name} is not valid Python: {error.msg}, on line {error.lineno}") from None
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    scope = _Scope(dict(_bindings(tree)))
    path = symbol.attribute.split(".")
    if path[0] not in scope.names and not _binds_unseen_names(tree, file):
        raise ValueError(f"{file.name} defines no {path[0]!r}{suggestion(path[0], scope.names)}")
    return scope.resolve(path)


def _module_file(name: str) -> Path | None:
    folders = [str(Path.cwd()), *sys.path]
    for part in name.split("."):
        found = PathFinder.find_spec(part, folders)
        if found is None:
            return None
        folders = list(found.submodule_search_locations or ())
    return Path(found.origin) if found and found.origin else None


def _bindings(block: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yields each name that a module or class body binds, also under if, try and with."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0], node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned = block.value if isinstance(block, ast.Assign | ast.AnnAssign) else None
            yield node.id, assigned or node
        else:
            yield from _bindings(node)


def _binds_unseen_names(tree: ast.Module, file: Path) -> bool:
    used = {getattr(node, "id", None) or getattr(node, "name", None) for node in ast.walk(tree)}
    is_dynamic = bool(used & {"*", "globals", "exec", "__getattr__"})
    return is_dynamic or file.name == "__init__.py"  # a package's attribute may be a submodule


def _parameters(function: Function, skip: int) -> list[SpecParameter]:
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    parameters = []
    for arg, default in zip([*positional, *args.kwonlyargs], defaults, strict=True):
        annotation = ast.unparse(arg.annotation) if arg.annotation else ""
        parameters.append(SpecParameter(arg.arg, annotation, default, keyword_only=arg in args.kwonlyargs))
    return parameters[skip:]


@dataclass(frozen=True)
class _Scope:
    names: dict[str, ast.AST]

    def resolve(self, path: list[str], built: bool = False) -> Definition | None:
        head, *rest = path
        node = self.names.get(head)
        if isinstance(node, ast.ClassDef):
            return self._of_class(node, rest, built)
        if isinstance(node, Function):
            return None if rest or built else Definition(_parameters(node, 0), self._code(node))
        # `warp = Warp.apply` and `net = Net(3).double()` lead on to their classes.
        steps: list[str] = []
        while isinstance(node, ast.Call | ast.Attribute):
            built |= isinstance(node, ast.Call)
            if isinstance(node, ast.Attribute) and not built:
                steps.insert(0, node.attr)
            node = node.func if isinstance(node, ast.Call) else node.value
        if not isinstance(node, ast.Name):
            return None
        others = _Scope({name: bound for name, bound in self.names.items() if name != head})
        return others.resolve([node.id, *steps, *rest], built)

    def _of_class(self, cls: ast.ClassDef, path: list[str], built: bool) -> Definition | None:
        lineage = self._lineage(cls)
        members = {name: node for ancestor in reversed(lineage) for name, node in _bindings(ancestor)}
        bases = [ast.unparse(base) for ancestor in lineage for base in ancestor.bases]
        is_function = any(base.endswith("Function") for base in bases)
        name = path[0] if path else "__call__" if "__call__" in members else "forward"
        if is_function and name == "apply":
            name = "forward"
        shows_all_members = set(bases) <= {"Function", "torch.autograd.Function"} and not built
        if path and name not in members and shows_all_members:
            choices = ["apply"] if is_function else list(members)
            raise ValueError(f"{cls.name} defines no {path[0]!r}{suggestion(path[0], choices)}")
        method = members.get(name)
        if not isinstance(method, ast.FunctionDef) or len(path) > 1:
            return None
        if is_function:
            skip = "setup_context" not in members
        else:
            skip = "staticmethod" not in map(ast.unparse, method.decorator_list)
        init = None if is_function or built or path else members.get("__init__")
        constructor = _parameters(init, 1) if isinstance(init, ast.FunctionDef) else None
        return Definition(_parameters(method, skip), self._code(cls), constructor)

    def _lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        lineage = [cls]
        for ancestor in lineage:
            bases = [self.names.get(ast.unparse(base)) for base in ancestor.bases]
            lineage += [base for base in bases if isinstance(base, ast.ClassDef) and base not in lineage]
        return lineage

    def _code(self, start: ast.AST) -> list[ast.AST]:
        code = [start]
        for piece in code:
            for node in ast.walk(piece):
                used = self.names.get(node.id) if isinstance(node, ast.Name) else None
                if used is not None and used not in code:
                    code.append(used)
        return code
