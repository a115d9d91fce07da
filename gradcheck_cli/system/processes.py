"""Finds a process's descendants and the files that they are writing, and ends them. It needs /proc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import stat
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_PR_SET_CHILD_SUBREAPER = 36


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    flags: int
    modified: float

    @property
    def is_written(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY


def _status(task: Path) -> list[str]:
    """Returns the fields after the task's name: its state, its parent and so on. Empty once it has ended."""
    with contextlib.suppress(OSError):
        return (task / "stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


def is_working(task: int) -> bool:
    """Whether this process or thread is computing or waiting for a disk, as opposed to sleeping."""
    return _status(_PROC / str(task))[:1] in (["R"], ["D"])


def command_line(process: int) -> str:
    with contextlib.suppress(OSError):
        return (_PROC / str(process) / "cmdline").read_text(errors="replace")
    return ""


def adopt_orphans() -> None:
    """Keeps a descendant that outlives its parent under this process, which reaps it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(root: int, sparing: Collection[int] = ()) -> dict[int, int]:
    """Returns the parent of each living process under `root`, but none at or under those spared."""
    children: dict[int, list[int]] = {}
    for folder in _PROC.glob("[0-9]*"):
        if (status := _status(folder)) and status[0] != "Z" and int(folder.name) not in sparing:
            children.setdefault(int(status[1]), []).append(int(folder.name))
    found, pending = {}, [root]
    while pending:
        parent = pending.pop()
        found.update(dict.fromkeys(children.get(parent, ()), parent))
        pending += children.pop(parent, ())
    return found


def end_descendants(root: int, sparing: Collection[int] = ()) -> None:
    """Kills all under `root`. It freezes them first, so that none saves its model on another's death."""
    frozen: set[int] = set()
    while moving := descendants(root, sparing).keys() - frozen:
        _send(signal.SIGSTOP, moving)
        frozen |= moving
    _send(signal.SIGKILL, frozen)


def _send(number: int, processes: Collection[int]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process, number)


def open_files(process: int) -> list[OpenFile]:
    """Returns the ordinary files that the process has open, and that still have a name."""
    folder, found = _PROC / str(process), []
    with contextlib.suppress(OSError):
        for link in list((folder / "fd").iterdir()):
            with contextlib.suppress(OSError):  # it was closed meanwhile
                status = link.stat()
                if stat.S_ISREG(status.st_mode) and status.st_nlink:
                    words = (folder / "fdinfo" / link.name).read_text().split()
                    flags = int(words[words.index("flags:") + 1], 8)
                    found.append(OpenFile(int(link.name), str(link.readlink()), flags, status.st_mtime))
    return found
