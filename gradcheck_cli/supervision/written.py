"""Lists the files that a script wrote."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_MOST_LOOKED_AT = 20_000  # the working directory may hold a data set
_MOST_NAMED = 20
_CLOCK_TICK = 0.01  # a file's time may lag the clock by this


def files_written(named: Sequence[str], since: float, ignoring: tuple[str, ...]) -> list[Path]:
    """Returns the files changed since then, among those named and under the working directory.

    Python names those that it opens. Native code, such as safetensors, shows only in a file's time.
    """
    folders = [path for path in named if Path(path).is_dir()]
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
    here = Path.cwd()
    names = [str(file.relative_to(here) if file.is_relative_to(here) else file) for file in files]
    more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"Written while the script ran: {', '.join(names[:_MOST_NAMED])}{more}."
