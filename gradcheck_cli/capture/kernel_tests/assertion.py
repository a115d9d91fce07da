"""Finds the tensors that a failed assertion was about, whatever helper made it."""

from __future__ import annotations

import ast
import functools
import linecache
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradcheck_cli.capture.calls import MESSAGE_LENGTH
from gradcheck_cli.ops.tensors import as_real
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.tape.entries import leaves_in
from gradcheck_cli.torch_internals.graph import is_plain

_CLOSE_BY_DEFAULT = {"allclose": (1e-5, 1e-8)}  # rtol and atol
# torch's assert_close says this of a shape, a dtype or a device, before it looks at any number.
_OF_AN_ATTRIBUTE = "The values for attribute"


@dataclass(frozen=True)
class Assertion:
    """A test's failure, with the tensors and tolerances that the failing line refers to."""

    message: str
    location: str | None
    operands: list[list[Tensor]]  # of the failing statement in each frame, the innermost first
    tolerance: tuple[float, float] | None  # rtol and atol, where they can be told

    @classmethod
    def of(cls, error: BaseException) -> Assertion:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        is_assertion = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
        compares = is_assertion and _OF_AN_ATTRIBUTE not in str(error)
        statements = [_Statement(frame, line) for frame, line in frames] if compares else []
        words = " ".join(f"{type(error).__name__}: {error}".split())[: MESSAGE_LENGTH // 3].removesuffix(":")
        return cls(
            words,
            user_frame((frame.f_code.co_filename, line) for frame, line in frames),
            [found for statement in statements if (found := statement.tensors())],
            next(filter(None, (statement.tolerance() for statement in statements)), None),
        )

    @property
    def tensors(self) -> list[Tensor]:
        return list({id(tensor): tensor for each in self.operands for tensor in each}.values())


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Module([], [])


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


class _Statement:
    """The statement that a frame was at, with the conditions that led to it."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame, self._line = frame, line
        tree = _parsed("".join(linecache.getlines(frame.f_code.co_filename)))
        around = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _spans(node, line)]
        self._scope = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), tree)
        conditions = [node.test for node in around if isinstance(node, ast.If)]
        own = [node.test if isinstance(node, ast.Assert) else node for node in around[-1:]]
        self._parts: list[ast.AST] = [*own, *conditions[-1:]]

    def _evaluated(self, node: ast.AST) -> Any:
        """Returns the value of a name, or of attributes and items of one. It calls nothing."""
        if any(isinstance(part, ast.Call | ast.NamedExpr | ast.Await | ast.Yield) for part in ast.walk(node)):
            return None
        with suppress(Exception):
            code = compile(ast.Expression(node), "<assertion>", "eval")  # type: ignore[arg-type]
            return eval(code, self._frame.f_globals, self._frame.f_locals)
        return None

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that it names, and those from which its numbers and flags were computed."""
        found: dict[int, Tensor] = {}
        pending, followed = list(self._parts), set[str]()
        while pending:
            for node in self._references(pending.pop(0)):
                value = self._evaluated(node)
                arrays = [each for each in leaves_in(value, np.ndarray) if each.dtype.kind in "fc"]
                tensors = [*leaves_in(value, Tensor), *map(torch.tensor, arrays)]
                numbers = [t for t in tensors if is_plain(t) and (t.is_floating_point() or t.is_complex())]
                found.update({id(tensor): tensor for tensor in numbers})
                name = node.id if isinstance(node, ast.Name) else _root_name(node)
                if name and name not in followed and not _is_signed(numbers):
                    followed.add(name)
                    pending += self._assigned_to(name)
        return list(found.values())

    def _references(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yields each whole `a.b[c]`, so that `out.shape` is not taken for `out`."""
        if isinstance(node, ast.Call):
            callee = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            for part in (*callee, *node.args, *(keyword.value for keyword in node.keywords)):
                yield from self._references(part)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not _has_call(node):
            yield node
            if isinstance(node, ast.Subscript) and isinstance(self._evaluated(node.value), Tensor):
                yield from self._references(node.value)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._references(child)

    def _assigned_to(self, name: str) -> list[ast.expr]:
        """Returns the expression that was last assigned to this name, if there is one."""
        assignments = [
            node
            for node in ast.walk(self._scope)
            if isinstance(node, ast.Assign)
            and node.lineno <= self._line
            and any(getattr(part, "id", None) == name for target in node.targets for part in ast.walk(target))
        ]
        return [max(assignments, key=lambda node: node.lineno).value] if assignments else []

    def tolerance(self) -> tuple[float, float] | None:
        """Returns the rtol and atol that it passes on, or else those that its function was given."""
        for call in (node for part in self._parts for node in ast.walk(part) if isinstance(node, ast.Call)):
            given = {keyword.arg: self._evaluated(keyword.value) for keyword in call.keywords}
            rtol, atol = _CLOSE_BY_DEFAULT.get(getattr(call.func, "attr", ""), (None, None))
            if found := _as_tolerance(given.get("rtol", rtol), given.get("atol", atol)):
                return found
        return _as_tolerance(*map(self._frame.f_locals.get, ("rtol", "atol")))


def _as_tolerance(rtol: object, atol: object) -> tuple[float, float] | None:
    return (rtol, atol) if isinstance(rtol, int | float) and isinstance(atol, int | float) else None


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


def _root_name(node: ast.AST) -> str | None:
    """Returns the name of a container of which this is an item. An attribute leads nowhere."""
    return getattr(node.value, "id", None) if isinstance(node, ast.Subscript) else None


def _is_signed(numbers: list[Tensor]) -> bool:
    """Whether these are results themselves. An error that was computed from results has no sign."""
    return bool(numbers) and all(tensor.dim() and bool((as_real(tensor) < 0).any()) for tensor in numbers)
