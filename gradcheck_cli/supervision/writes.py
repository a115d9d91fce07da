"""Follows a script's writes: which are under way, waiting for those, and which files it wrote."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gradcheck_cli.system.frames import relative_to_cwd
from gradcheck_cli.system.processes import open_files

POLL_SECONDS = 0.05
PATIENCE = 10.0  # seconds without a byte written, after which a file is merely open
_SECONDS_IN_SILENCE = 2.0
_MOST_LOOKED_AT = 20_000  # the working directory may hold a data set
_MOST_NAMED = 20
_CLOCK_TICK = 0.01  # a file's time may lag the clock by this


def files_being_written(process: int, ignoring: Collection[str] = ()) -> dict[int, str]:
    """Returns, by descriptor, the files that a stop could cut short. One opened to append is a log."""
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


def files_written(named: Sequence[str], since: float, ignoring: tuple[str, ...]) -> list[Path]:
    """Returns the files changed since then, among those named and under the working directory.

    Python names those that it opens. Native code, such as safetensors, shows only in a file's time.
    """
    # Not the system's temporary folder or any above it, where other programs write too.
    shared = Path(tempfile.gettempdir()).resolve()
    folders = [
        path for path in named if Path(path).is_dir() and not shared.is_relative_to(Path(path).resolve())
    ]
    found = set()
    for path in {*named, *itertools.islice(_files_under([*folders, str(Path.cwd())]), _MOST_LOOKED_AT)}:
        with suppress(OSError):
            if Path(path).is_file() and Path(path).stat().st_ctime >= since - _CLOCK_TICK:
                found.add(os.path.realpath(path))
    return sorted(Path(path) for path in found if not path.startswith(ignoring))


def _files_under(folders: list[str]) -> Iterator[str]:
    pending = deque(folders)
    while pending:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith((".", "__pycache__")):
                    pending.append(entry.path)
                yield entry.path


def describe_files(files: Sequence[Path]) -> str:
    if not files:
        return "The script wrote no file."
    names = [relative_to_cwd(str(file)) for file in files]
    more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"Written while the script ran: {', '.join(names[:_MOST_NAMED])}{more}."
