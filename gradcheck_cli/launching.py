"""Starts this package's own processes, and ends them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

NEEDS_FORK = (
    "gradcheck-doctor runs ops in forked processes, and this system has no fork. On Windows, use WSL. "
    "The explain command works without it."
)

# Collecting garbage would only slow the imports.
_BOOT = """\
import gc, importlib, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv.pop(1)) or filter(None, sys.path)
module = importlib.import_module(sys.argv.pop(1))
gc.freeze()
gc.enable()
module.main()
"""


def can_fork() -> bool:
    return hasattr(os, "fork")


def without_hiding_torch(path: Sequence[str]) -> list[str]:
    """Returns the import path with each folder last that has another package named `torch`."""

    def hides_torch(folder: str) -> bool:
        package = Path(folder, "torch")
        with contextlib.suppress(OSError):
            # Every build of torch has its compiled core.
            return (package / "__init__.py").is_file() and not any(package.glob("_C.*"))
        return False

    return sorted(map(str, path), key=hides_torch)


def start_python(
    module: str,
    arguments: Sequence[object],
    *,
    under: Sequence[str] = (),
    own_path: bool = False,
    unbuffered: bool = False,
    **options: Any,
) -> subprocess.Popen[Any]:
    """Runs the module's `main` in a process group of its own, so that Ctrl-C stays ours to handle.

    It imports what this process would, unless `own_path` leaves it the path of a plain `python`. `under` is
    a command to run it with, and `options` go to Popen.
    """
    path = json.dumps([] if own_path else without_hiding_torch(sys.path))
    command = [*under, sys.executable, *["-u"] * unbuffered, "-c", _BOOT, path, module, *map(str, arguments)]
    return subprocess.Popen(command, **{"start_new_session": True, **options})


def kill_group(leader: int) -> None:
    """Ends a process with whatever it started, such as a compiler."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
