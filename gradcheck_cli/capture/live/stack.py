"""Finds the lines of the user's own from which a check was called."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

import gradcheck_cli

_PREFIXES = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()]
INSTALLED = tuple(f"{folder}{os.sep}" for folder in (*_PREFIXES, *site.getsitepackages()))
MACHINERY = ("<", *(f"{Path(package.__path__[0])}{os.sep}" for package in (torch, gradcheck_cli)))
# Calls that report, or that finish the comparison which is under way.
_NO_CHECK = re.compile(
    r"print|float|len|zip|sys\.exit|(.*\.)?(assert\w*|allclose|backward|grad|clone|detach|item|abs|max|sum|\w+_like)"
)


def user_stack() -> list[str]:
    """Returns the user's lines on the stack as "file:line", innermost first.

    Installed packages count only where nothing else does.
    """
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)]
    lines = [line for line in lines if not line.startswith(MACHINERY)]
    return [line for line in lines if not line.startswith(INSTALLED)] or lines[:1] or ["<input>:1"]


def may_check_later(stack: Iterable[tuple[FrameType, int]] | None = None) -> bool:
    """Whether the user's code on the stack may make another check: it is in a loop, or has calls to come."""
    for frame, line in stack or traceback.walk_stack(inspect.currentframe()):
        if not (file := frame.f_code.co_filename).startswith((*MACHINERY, *INSTALLED)):
            try:
                scope = ast.parse("".join(linecache.getlines(file)))
            except (SyntaxError, ValueError):
                return True
            if _has_calls_after(scope.body, line):
                return True
    return False


def _has_calls_after(block: list[ast.stmt], line: int) -> bool:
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


def line_in_test(function_name: str, file: str) -> str | None:
    """Returns the test's own "file:line" on the stack, which may be far above a shared helper's check.

    A test that was generated under another name, and a fixture, get the outermost line in the test's file.
    """
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    named = [(code, line) for code, line in frames if code.co_name == function_name]
    own = named or [
        (code, line) for code, line in frames if code.co_filename == file and code.co_name != "<module>"
    ]
    return f"{own[-1][0].co_filename}:{own[-1][1]}" if own else None
