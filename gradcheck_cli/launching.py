"""Starts this package's own processes, and ends them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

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
    path = json.dumps([] if own_path else list(map(str, sys.path)))
    command = [*under, sys.executable, *["-u"] * unbuffered, "-c", _BOOT, path, module, *map(str, arguments)]
    return subprocess.Popen(command, **{"start_new_session": True, **options})


def kill_group(leader: int) -> None:
    """Ends a process with whatever it started, such as a compiler."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
