"""Installs the native handler that describes a fatal signal."""

from __future__ import annotations

import contextlib
import ctypes
from pathlib import Path

from gradcheck_cli.build import BuildError
from gradcheck_cli.build.host import build_library
from gradcheck_cli.ops.worker_state import WorkerState

_SOURCE = Path(__file__).with_name("fault_handler.c")


def report_faults(worker: WorkerState) -> None:
    """Without a compiler there is no report, and the session finds the tensor by elimination."""
    if worker.device.type == "cpu":
        with contextlib.suppress(BuildError, OSError):
            ctypes.CDLL(str(build_library(_SOURCE, ["-ldl"]))).report_faults()
