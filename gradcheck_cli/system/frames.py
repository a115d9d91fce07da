"""Finds the user's own line in a Python stack."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from pathlib import PurePath

_DUMPED_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_PRINTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
# Torch may be a source tree, and any other folder of that name is the user's own.
_TORCH = PurePath(getattr(importlib.util.find_spec("torch"), "origin", None) or "torch/__init__.py").parent
_MACHINERY = re.compile(
    rf"^<|^{re.escape(_TORCH.as_posix())}/|-packages/torch/"
    r"|/gradcheck_cli/(?!ops/bundled/)|/lib/python3[.\d]*/(?!\w+-packages/)"
)


def user_frame(innermost_first: Iterable[tuple[str, int | str | None]]) -> str | None:
    for filename, line in innermost_first:
        if not _MACHINERY.search(PurePath(filename).as_posix()):
            return f"{filename}:{line}"
    return None


def user_frame_in_dump(output: str) -> str | None:
    """The same, from the stacks that faulthandler prints as a process dies."""
    return user_frame(_DUMPED_FRAME.findall(output))


def user_frame_in_traceback(text: str) -> str | None:
    """The same, from a traceback, which has the innermost frame last."""
    return user_frame(reversed(_PRINTED_FRAME.findall(text)))
