"""For a scan that torchrun starts once for each rank: a machine's first rank reports for them all."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.scan.training import OBSERVER
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.program import Program, Task
from gradcheck_cli.supervision.running import Running

FOLDER = "training"
_POLL_SECONDS = 0.05


def shared_folder() -> Path | None:
    """Returns a place in the folder that torchrun makes for one attempt, if torchrun started this process."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <attempt>/<local rank>/error.json
    is_one_of_many = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    return Path(error_file).parents[1] / "gradcheck-doctor" if error_file and is_one_of_many else None


def is_follower() -> bool:
    return shared_folder() is not None and os.environ.get("LOCAL_RANK") != "0"


def follow(program: Program, patience: float) -> None:
    """Runs this rank's script for the first rank's scan. Its failure is for that one to report."""
    shared = shared_folder()
    assert shared is not None
    folder = Folder(shared / FOLDER)
    allow_interrupts()
    while folder.read(COMMAND, "settings") is None:
        time.sleep(_POLL_SECONDS)
    with Running(program, folder, Task(OBSERVER, patience), owns_folder=False) as run:
        while not run.poll(_POLL_SECONDS) and folder.is_held(COMMAND) and not folder.has(COMMAND, "over"):
            pass
