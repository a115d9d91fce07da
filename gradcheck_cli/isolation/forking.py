"""What makes a process unfit to fork workers from. Only Linux can tell, so elsewhere none is fit."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_SELF = Path("/proc/self")


def can_inspect() -> bool:
    return sys.platform == "linux" and (_SELF / "task").is_dir()


def shared_with_forks() -> set[str]:
    """Returns what a fork would share and not copy: open files, which CUDA's are too, and shared memory."""
    found = set()
    for link in list((_SELF / "fd").iterdir()):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            found.add(f"{link.name} {link.readlink()}")
    maps = (_SELF / "maps").read_text(errors="replace").splitlines()
    return found | {line for line in maps if " rw-s " in line}


def holds_gpu(shared: set[str]) -> bool:
    return any("/dev/nvidia" in each for each in shared)


def has_threads() -> bool:
    """Ask just after a fork, for which OpenBLAS ends its own."""
    return len(list((_SELF / "task").iterdir())) > 1


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yields a name for this socket, whose own path may be longer than an address can be."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"{_SELF}/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
