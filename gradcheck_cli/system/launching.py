"""Starts this package's own processes, and ends them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

NEEDS_FORK = (
    "gradcheck-doctor runs ops in forked processes, and this system has no fork. On Windows, use WSL. "
    "The explain command works without it."
)

SCRATCH_VARIABLE = "GRADCHECK_DOCTOR_SCRATCH"  # the folder in which a worker may write
TASK_VARIABLE = "GRADCHECK_DOCTOR_TASK"  # set in the processes of a script that we supervise
OUR_FORKING_THREAD = "gradcheck-doctor-fork"

# Collecting garbage would only slow the imports.
_BOOT = """\
import gc, importlib, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv.pop(1))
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


def without_our_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a process of ours, which is no part of any script that started it."""
    return {name: value for name, value in environment.items() if name != TASK_VARIABLE}


def start_python(
    module: str,
    arguments: Sequence[object],
    *,
    under: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> subprocess.Popen[Any]:
    """Runs the module's `main` in a process group of its own, so that Ctrl-C stays ours to handle.

    It imports what this process would. `under` is a command to run it with, and `options` go to Popen.
    """
    path = json.dumps(without_hiding_torch(sys.path))
    command = [*under, sys.executable, "-c", _BOOT, path, module, *map(str, arguments)]
    variables = without_our_variables(os.environ if env is None else env)
    return subprocess.Popen(command, env=variables, **{"start_new_session": True, **options})


def kill_group(leader: int) -> None:
    """Ends a process with whatever it started, such as a compiler."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
