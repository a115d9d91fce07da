"""Tells which writes are under way, and waits for them."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from gradcheck_cli.system.processes import open_files

POLL_SECONDS = 0.05
PATIENCE = 10.0  # seconds without a byte written, after which a file is merely open
_SECONDS_IN_SILENCE = 2.0


def files_being_written(process: int, ignoring: Collection[str] = ()) -> dict[int, str]:
    """Returns, by descriptor, those that a stop could cut short. One that is only appended to is a log."""
    return {
        file.descriptor: file.path
        for file in open_files(process)
        if file.is_written
        and not file.flags & os.O_APPEND
        and time.time() - file.modified < PATIENCE
        and not file.path.startswith(("/dev/shm/", *ignoring))
    }


def written_by_children(parents: Mapping[int, int], ignoring: Collection[str]) -> list[str]:
    """Returns the files that these processes are writing, without those that a fork merely inherited."""
    files = {process: files_being_written(process, ignoring) for process in {*parents, *parents.values()}}
    return [
        path
        for process, parent in parents.items()
        for descriptor, path in files[process].items()
        if files[parent].get(descriptor) != path
    ]


def wait_for(unfinished: Callable[[float], list[str]], limit: float) -> list[str]:
    """Waits until nothing is unfinished, twice in a row, or `limit` seconds pass. Returns what is left.

    `unfinished` gets the seconds waited so far.
    """
    started, was_quiet, has_said = time.monotonic(), False, False
    while True:
        waited = time.monotonic() - started
        left = list(dict.fromkeys(unfinished(waited)))
        if waited > limit or (was_quiet and not left):
            return left
        if left and waited > _SECONDS_IN_SILENCE and not has_said:
            has_said = True
            with suppress(OSError, ValueError):
                print(f"Waiting up to {limit:g} s for the script to finish {left[0]}.", file=sys.stderr)
        was_quiet = not left
        time.sleep(POLL_SECONDS)
