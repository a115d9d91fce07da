"""Starts in a watched script before its first line, and so imports neither torch nor numpy."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import TYPE_CHECKING

from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.system.after_import import after_import

if TYPE_CHECKING:
    from gradcheck_cli.supervision.resident import Resident


def start(resident: Resident) -> None:
    """Seeds each generator as it comes to be, so that the script's own seeds have the last word."""
    if not resident.is_the_script:
        return
    seed = resident.folder.read(COMMAND, "seed")
    random.seed(seed)
    ctypes.CDLL(None).srand(seed % 2**31)
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed % 2**32))

    def watch() -> None:
        from gradcheck_cli.capture.live import script

        script.watch(resident, resident.folder.read(COMMAND, "origin"))

    after_import("torch", resident.owning_failures(watch))
