"""Sends Python's writes to stand-ins for the user's files, so that code can run again and change none."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change a file, with the places of each path and of its `dir_fd`.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.rename": ((0, 2), (1, 3)),
    "os.truncate": ((0, None),),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
}


def _absolute(path: Any, folder: int | None = None) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None  # a descriptor
    start = f"/dev/fd/{folder}" if folder not in (None, -1) else ""
    return os.path.abspath(os.path.join(start and os.path.realpath(start), os.fsdecode(path)))  # noqa: PTH100, PTH118


class Overlay:
    """Code reads back what it wrote. A change that cannot be sent elsewhere raises PermissionError."""

    def __init__(self, scratch: Path, protects: Callable[[str], bool]) -> None:
        """`protects` gets a path with no links in it, just before something would change it."""
        self._root, self._protects = scratch / "stand-ins", protects
        self._made: set[str] = set()
        self._thread = threading.local()
        self._is_installed = False  # a module that was imported meanwhile may keep our functions for good
        self.spared_threads: set[int | None] = set()

    @property
    def applies(self) -> bool:
        is_spared = getattr(self._thread, "is_at_work", False) or threading.get_ident() in self.spared_threads
        return self._is_installed and not is_spared

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        self._thread.is_at_work = True
        try:
            yield
        finally:
            self._thread.is_at_work = False

    def guards(self, path: Any, folder: int | None = None) -> bool:
        """Whether this thread must leave the file alone. `folder` is a `dir_fd`."""
        if not self.applies or (absolute := _absolute(path, folder)) is None:
            return False
        with self._at_work():
            return self._protects(os.path.realpath(absolute))

    def _stand_in(self, path: str) -> str:
        return f"{self._root}/{self._owner}{path}"

    @functools.cached_property
    def _owner(self) -> int:
        return os.getpid()

    def for_reading(self, path: Any, folder: int | None = None) -> Any:
        absolute = _absolute(path, folder) if self._made and self.applies else None
        return self._stand_in(absolute) if absolute and absolute in self._made else path

    def for_writing(self, path: Any, folder: int | None = None, *, keeps_content: bool = False) -> Any:
        """Returns the path to write to: for a guarded file, that of its stand-in."""
        if not self.guards(path, folder) or (absolute := _absolute(path, folder)) is None:
            return path
        with self._at_work():
            stand_in = Path(self._stand_in(absolute))
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            if absolute not in self._made and Path(absolute).is_file():
                shutil.copy(absolute, stand_in) if keeps_content else stand_in.touch()
        self._made.add(absolute)
        return str(stand_in)

    def refuse_changes(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook, for code that took its functions before they were replaced."""
        # `tempfile` opens its folder by name, and its opener then makes the file.
        opens = event == "open" and args[2] & WRITING and not os.path.isdir(args[0])  # noqa: PTH112
        places = ((0, None),) if opens else _CHANGES.get(event, ())
        for path, folder in places:
            if self.guards(args[path], None if folder is None else args[folder]):
                reason = "gradcheck-doctor runs this code again, and does not let it change your files"
                raise PermissionError(errno.EACCES, reason, args[path])

    # These take the place of Python's functions, each of which comes first among the arguments.

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+") or (kwargs.get("opener") and os.path.isdir(file)):  # noqa: PTH112
            path = self.for_reading(file)
        else:
            path = self.for_writing(file, keeps_content="+" in mode and "w" not in mode)
        return original(path, mode, *args, **kwargs)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("dir_fd")
        if flags & WRITING:
            path = self.for_writing(path, folder, keeps_content=not flags & (os.O_TRUNC | os.O_APPEND))
        else:
            path = self.for_reading(path, folder)
        return original(path, flags, *args, **kwargs)

    def _look(self, original: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return original(self.for_reading(path, kwargs.get("dir_fd")), *args, **kwargs)

    def _change(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.for_writing(path, kwargs.get("dir_fd"), keeps_content=True), *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (self.guards(path, kwargs.get("dir_fd")) and Path(os.fsdecode(path)).exists()):
            original(self.for_writing(path, kwargs.get("dir_fd")), *args, **kwargs)
        # Otherwise the first run has made it, or has removed it to make it anew.

    def _remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if not self.guards(path, dir_fd):
            original(path, dir_fd=dir_fd)
        elif (absolute := _absolute(path, dir_fd)) in self._made:
            self._made.remove(absolute)
            with suppress(OSError):
                original(self._stand_in(absolute))

    def _rename(self, original: Any, src: Any, dst: Any, **folders: Any) -> None:
        src_folder, dst_folder = folders.get("src_dir_fd"), folders.get("dst_dir_fd")
        if not self.guards(src, src_folder) and not self.guards(dst, dst_folder):
            original(src, dst, **folders)
        elif Path(source := os.fsdecode(self.for_reading(src, src_folder))).is_file():
            target = self.for_writing(dst, dst_folder)
            with self._at_work():
                shutil.copy(source, target)

    def install(self, undo: ExitStack) -> None:
        self._is_installed = True
        undo.callback(setattr, self, "_is_installed", False)
        replacements: dict[Any, Any] = {
            self._open: [(builtins, "open"), (io, "open")],
            self._open_descriptor: [(os, "open")],
            self._look: [(os, name) for name in ("stat", "lstat", "access", "listdir", "scandir")],
            self._change: [(os, name) for name in ("chmod", "utime", "truncate")],
            self._make_folder: [(os, "mkdir")],
            self._remove: [(os, name) for name in ("remove", "unlink", "rmdir")],
            self._rename: [(os, name) for name in ("rename", "replace")],
        }
        for replacement, places in replacements.items():
            for module, name in places:
                original = getattr(module, name)
                bound = functools.partial(replacement, original)
                setattr(module, name, functools.update_wrapper(bound, original))
                undo.callback(setattr, module, name, original)
