"""Finds the user's own lines in a Python stack."""

from __future__ import annotations

import importlib.util
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path, PurePath

_DUMPED_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_PRINTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
# Torch may be a source tree, and any other folder of that name is the user's own.
_TORCH = PurePath(getattr(importlib.util.find_spec("torch"), "origin", None) or "torch/__init__.py").parent
_PREFIXES = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()]
# A .pth file may lend this environment another one's packages.
_LENT = [folder for folder in sys.path if PurePath(folder).name == "site-packages"]
INSTALLED = tuple(f"{folder}{os.sep}" for folder in (*_PREFIXES, *site.getsitepackages(), *_LENT))
_MACHINERY = re.compile(
    rf"^<|^{re.escape(_TORCH.as_posix())}/|-packages/torch/"
    r"|/gradcheck_cli/(?!ops/bundled/)|/lib/python3[.\d]*/(?!\w+-packages/)"
)


def is_machinery(file: str) -> bool:
    """Whether the file is torch's, Python's own or this tool's."""
    return bool(_MACHINERY.search(PurePath(file).as_posix()))


def user_frame(innermost_first: Iterable[tuple[str, int | str | None]]) -> str | None:
    """Returns the first "file:line" that is no machinery. It may lie in an installed library."""
    return next((f"{file}:{line}" for file, line in innermost_first if not is_machinery(file)), None)


def user_frame_in_dump(output: str) -> str | None:
    """Returns the user's line from the stacks that faulthandler prints as a process dies."""
    return user_frame(_DUMPED_FRAME.findall(output))


def user_frame_in_traceback(text: str) -> str | None:
    """Returns the user's line from a printed traceback, which has the innermost frame last."""
    return user_frame(reversed(_PRINTED_FRAME.findall(text)))


def user_stack() -> list[str]:
    """Returns the user's lines on the current stack as "file:line", innermost first.

    Installed libraries count only where nothing else does.
    """
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    lines = [f"{file}:{line}" for file, line in frames if not is_machinery(file)]
    return [line for line in lines if not line.startswith(INSTALLED)] or lines[:1] or ["<input>:1"]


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


def relative_to_cwd(location: str) -> str:
    """Returns a path or a "file:line" relative to the working directory, if it lies under that."""
    path = Path(location)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else location
