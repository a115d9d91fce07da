"""Arithmetic on params, such as `2*C` or `N+1`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradcheck_cli.results.model import Params
from gradcheck_cli.spec import limits

_LARGEST_EXPONENT = 64


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > _LARGEST_EXPONENT:
        raise OverflowError("the exponent is too large")
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)


@dataclass(frozen=True)
class Formula:
    """A param's name, or arithmetic on params and numbers."""

    text: str
    names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Formula | None:
        text = text.strip()
        if text.isidentifier():
            return cls(text, (text,))
        if len(text) > limits.FORMULA_LENGTH or not all(c.isalnum() or c in "_.+-*/%() " for c in text):
            return None
        try:
            nodes = list(ast.walk(ast.parse(text, mode="eval").body))
        except SyntaxError:
            return None
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        if not all(isinstance(node, _SYNTAX) for node in nodes) or not all(map(is_number, constants)):
            return None
        return cls(text, tuple(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name))))

    def evaluate(self, params: Params) -> Any:
        if self.text in params:
            return params[self.text]
        try:
            return _evaluate(ast.parse(self.text, mode="eval").body, params)
        except (ArithmeticError, ValueError) as error:
            raise ValueError(f"cannot work out {self.text}: {error}") from None


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _evaluate(node: ast.expr, params: Params) -> Any:
    if isinstance(node, ast.BinOp):
        value = _OPERATORS[type(node.op)](_evaluate(node.left, params), _evaluate(node.right, params))
    elif isinstance(node, ast.UnaryOp):
        value = _OPERATORS[type(node.op)](_evaluate(node.operand, params))
    else:
        value = params[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)
    if not is_number(value):
        raise ValueError(f"{value!r} is not a number")
    if isinstance(value, int) and abs(value) > limits.INTEGER:
        raise OverflowError("the result is too large")
    return value
