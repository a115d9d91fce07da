"""For a scan that torchrun starts once for each rank: a machine's first rank reports for them all."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.launching import kill_group
from gradcheck_cli.scan.journal import Folder
from gradcheck_cli.scan.supervisor import Program, launch

_POLL_SECONDS = 0.05


def shared_folder() -> Path | None:
    """Returns a place in the folder that torchrun makes for one attempt, if torchrun started this process."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <attempt>/<local rank>/error.json
    is_one_of_many = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    return Path(error_file).parents[1] / "gradcheck-doctor" if error_file and is_one_of_many else None


def is_follower() -> bool:
    return shared_folder() is not None and os.environ.get("LOCAL_RANK") != "0"


def follow(program: Program) -> None:
    """Runs this rank's script for the first rank's scan. Its failure is for that one to report."""
    shared = shared_folder()
    assert shared is not None
    folder = Folder(shared / "first")
    allow_interrupts()
    while folder.read("scan", "steps") is None:
        time.sleep(_POLL_SECONDS)
    process = launch(program, folder)
    try:
        while process.poll() is None and folder.is_held("scan"):
            time.sleep(_POLL_SECONDS)
    finally:
        kill_group(process.pid)
        process.wait()
