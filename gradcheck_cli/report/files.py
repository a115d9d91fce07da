"""Writes report files whole or not at all. `-` stands for stdout."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from gradcheck_cli.report.text import silence

_REASONS = {FileNotFoundError: "its directory does not exist", FileExistsError: "it is a file"}


class OutputFiles:
    """The files that a command's flags name. `problems` gathers why any cannot be written, now or later."""

    def __init__(self, paths: Mapping[str, Path | None], taken: Mapping[Path, str]) -> None:
        """`taken` says who uses each file that must stay as it is."""
        self.paths = {flag: path for flag, path in paths.items() if path}
        self.problems: list[str] = []
        users = {os.path.realpath(path): user for path, user in taken.items()}
        for flag, path in self.paths.items():
            with self.noting_failure(flag, path):
                check_writable(path)
                place = "-" if is_stdout(path) else os.path.realpath(path)
                if users.setdefault(place, flag) != flag and place != os.devnull:
                    self.problems.append(f"{flag}: {path} is already taken by {users[place]}")
        self.takes_stdout = "-" in users

    @contextmanager
    def noting_failure(self, flag: str, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problems.append(f"{flag}: cannot write {path}: {_REASONS.get(type(error), error.strerror)}")

    def write(self, flag: str, text: str) -> None:
        with self.noting_failure(flag, self.paths[flag]):
            write_atomically(self.paths[flag], text)


def is_stdout(path: Path) -> bool:
    stream = _standard_stream(path)
    return stream is not None and stream is sys.stdout


def check_writable(path: Path) -> None:
    """Raises the OSError that writing `path` would, and leaves it as it is."""
    if _standard_stream(path) or path.is_fifo():  # to open and close a pipe would end it for its reader
        return
    with suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))
    if path.is_file() or not path.exists():
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_atomically(path: Path, text: str) -> None:
    """Writes UTF-8. A symlink is followed; a device or a pipe is written into rather than replaced."""
    data = text.encode(errors="backslashreplace")
    if stream := _standard_stream(path):
        try:
            stream.flush()
            stream.buffer.write(data)
            stream.flush()
        except BrokenPipeError:
            silence(stream.fileno())
    elif path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        _replace(Path(os.path.realpath(path)), data)


def _standard_stream(path: Path) -> TextIO | None:
    """Returns the stream that `path` stands for. Replacing a redirected stream's file would lose output."""
    if str(path) == "-":
        return sys.stdout
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)) and not path.samefile(os.devnull):
                return stream
    return None


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".gradcheck-doctor-{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
