"""Finds the lines of the user's own from which a check was called."""

from __future__ import annotations

import os
import site
import sysconfig
import traceback
from pathlib import Path

import torch

import gradcheck_cli

_PREFIXES = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()]
INSTALLED = tuple(f"{folder}{os.sep}" for folder in (*_PREFIXES, *site.getsitepackages()))
_MACHINERY = ("<", *(f"{Path(package.__path__[0])}{os.sep}" for package in (torch, gradcheck_cli)))


def user_stack() -> list[str]:
    """Returns the user's lines on the stack as "file:line", innermost first.

    Installed packages count only where nothing else does.
    """
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)]
    lines = [line for line in lines if not line.startswith(_MACHINERY)]
    return [line for line in lines if not line.startswith(INSTALLED)] or lines[:1] or ["<input>:1"]
