"""Where torch writes files without Python's `open`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from gradcheck_cli.torch_internals import internal
from gradcheck_cli.torch_internals.graph import Undo, surround

EXTENSION_BUILDER = "torch.utils.cpp_extension"


def redirect_saves(redirect: Callable[[str], str]) -> Undo:
    """Gives `redirect` each path that torch.save is about to write, and writes to the one that it returns."""

    def open_writer(original: Any, target: Any) -> Any:
        return original(redirect(os.fspath(target)) if isinstance(target, str | os.PathLike) else target)

    return surround(internal("torch:serialization"), "_open_zipfile_writer", open_writer)


def skip_builds(is_skipped: Callable[[str], bool]) -> Undo:
    """Has cpp_extension load what is already built in these build directories."""

    def build(original: Any, directory: str, *args: Any, **kwargs: Any) -> None:
        if not is_skipped(directory):
            original(directory, *args, **kwargs)

    return surround(internal(EXTENSION_BUILDER), "_run_ninja_build", build)
