"""Guesses from a script's source whether a failed check has kept later ones from running."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import traceback
from collections.abc import Iterable
from types import FrameType

from gradcheck_cli.system.frames import INSTALLED, is_machinery

# Calls that report, or that finish the comparison which is under way.
_NO_CHECK = re.compile(
    r"print|float|len|zip|sys\.exit|(.*\.)?(assert\w*|allclose|backward|grad|clone|detach|item|abs|max|sum|\w+_like)"
)


def may_check_later(stack: Iterable[tuple[FrameType, int]] | None = None) -> bool:
    """Whether the user's code on the stack may make another check: it is in a loop, or has calls to come."""
    for frame, line in stack or traceback.walk_stack(inspect.currentframe()):
        if not is_machinery(file := frame.f_code.co_filename) and not file.startswith(INSTALLED):
            try:
                scope = ast.parse("".join(linecache.getlines(file)))
            except (SyntaxError, ValueError):
                return True
            if _has_calls_after(scope.body, line):
                return True
    return False


def _has_calls_after(block: list[ast.stmt], line: int) -> bool:
    """Whether the block runs this line in a loop, or goes on from it to a call that may be a check."""
    here = next((each for each in block if each.lineno <= line <= (each.end_lineno or 0)), None)
    if here is None:
        return False
    if isinstance(here, ast.For | ast.While):
        return True
    inside = any(_has_calls_after(getattr(here, part, []), line) for part in ("body", "orelse"))
    if isinstance(here, ast.FunctionDef | ast.ClassDef):
        return inside  # what follows a definition is for its caller's frame to tell
    calls = (
        node
        for each in block[block.index(here) + 1 :]
        for node in ast.walk(each)
        if isinstance(node, ast.Call)
    )
    return inside or any(not _NO_CHECK.fullmatch(ast.unparse(call.func)) for call in calls)
