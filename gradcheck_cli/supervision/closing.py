"""Closes a stopped script's open files as its `with` blocks would have, and runs none of its own code."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# What libraries call the objects that write an index or a trailer as they close, such as ZipFile.
_CONTAINER = re.compile(r"(File|Writer|_write|Shelf|Store|FileWrapper)$")
_PLAIN = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_HOPS = 3  # from a container to the file that it holds, as through its __dict__ and a buffer
_STANDARD_STREAMS = 3


def _library_class(kind: type) -> type | None:
    """Returns the nearest base that is not the user's, whose `close` might save a half-trained model."""
    for base in kind.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        is_installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
        if is_installed or base.__module__ in sys.builtin_module_names:
            return base
    return None


def _is_container(kind: type) -> bool:
    """Whether this class writes an index or a trailer as it closes."""
    base = _library_class(kind)
    return hasattr(base, "close") and any(_CONTAINER.search(each.__name__) for each in base.__mro__)  # type: ignore[union-attr]


def open_objects() -> list[Any]:
    """Returns each file object and each container of one, with the outer before the inner."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _PLAIN) or _is_container(kind)}
    found = {id(each): each for each in everything if type(each) in kinds}
    inner_first: list[Any] = []
    seen: set[int] = set()

    def visit(holder: Any) -> None:
        if id(holder) not in seen:
            seen.add(id(holder))
            for held in _held_by(holder, found, _HOPS):
                visit(held)
            inner_first.append(holder)

    for each in sorted(found.values(), key=lambda each: isinstance(each, _PLAIN)):
        visit(each)
    return inner_first[::-1]


def _held_by(holder: Any, among: dict[int, Any], hops: int) -> Iterator[Any]:
    for part in gc.get_referents(holder):
        if id(part) in among:
            yield part
        elif hops > 1 and not callable(part):
            yield from _held_by(part, among, hops - 1)


def descriptor_of(file: Any) -> int | None:
    """Returns the descriptor of a plain file that is open for writing."""
    with suppress(Exception):
        return int(file.fileno()) if isinstance(file, _PLAIN) and file.writable() else None
    return None


def end_files() -> None:
    """Closes each container. A plain file is flushed and pointed at /dev/null, so logging still works."""
    own = open_objects()
    for each in own:
        with suppress(Exception):
            if not isinstance(each, _PLAIN):
                _library_class(type(each)).close(each)  # type: ignore[union-attr]
            elif each.writable():
                each.flush()
    ctypes.CDLL(None).fflush(None)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(descriptor_of, own)):
        if descriptor is not None and descriptor >= _STANDARD_STREAMS:
            os.dup2(nowhere, descriptor, inheritable=False)  # which also lets a pipe's reader finish


def remove_temporary_folders() -> None:
    for each in gc.get_objects():
        if type(each) is tempfile.TemporaryDirectory:
            with suppress(OSError):
                each.cleanup()
