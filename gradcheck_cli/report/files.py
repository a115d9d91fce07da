"""Writes report files whole or not at all. Failures raise OSError, and `-` stands for stdout."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_STDOUT, _STDERR = 1, 2


def is_stdout(path: str | Path) -> bool:
    return _standard_stream(Path(path)) == _STDOUT


def check_writable(path: str | Path) -> None:
    """Raises what writing `path` would raise, and leaves it as it is."""
    path = Path(path)
    if _standard_stream(path):
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if not _is_special(path):
        draft = _draft_beside(_destination(path))
        draft.touch(exist_ok=False)
        draft.unlink()


def problems_with(outputs: Mapping[str, Path], taken: Mapping[Path, str]) -> list[str]:
    """Returns why the flags' files cannot be written. `taken` says who uses each file that must stay."""
    problems = []
    users = {os.path.realpath(path): user for path, user in taken.items()}
    for flag, path in outputs.items():
        try:
            check_writable(path)
        except OSError as error:
            problems.append(cannot_write(flag, path, error))
            continue
        place = "-" if is_stdout(path) else os.path.realpath(path)
        if place in users and place != os.devnull:
            problems.append(f"{flag}: {path} is already taken by {users[place]}")
        users.setdefault(place, flag)
    return problems


def cannot_write(flag: str, path: Path, error: OSError) -> str:
    reason = "its directory does not exist" if isinstance(error, FileNotFoundError) else error.strerror
    return f"{flag}: cannot write {path}: {reason}"


def write_atomically(path: str | Path, text: str) -> None:
    """Writes UTF-8. A symlink is followed; a device or a pipe is written into rather than replaced."""
    path, data = Path(path), text.encode(errors="backslashreplace")
    if descriptor := _standard_stream(path):
        _write_stream(descriptor, data)
    elif _is_special(path):
        path.write_bytes(data)
    else:
        _replace(_destination(path), data)


def _standard_stream(path: Path) -> int | None:
    """The descriptor that `path` stands for. Replacing a redirected stream's file would lose its output."""
    if str(path) == "-":
        return _STDOUT
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)) and not path.samefile(os.devnull):
                return descriptor
    return None


def _write_stream(descriptor: int, data: bytes) -> None:
    stream = sys.stdout if descriptor == _STDOUT else sys.stderr
    try:
        stream.flush()
        stream.buffer.write(data)
        stream.flush()
    except BrokenPipeError:
        # The reader has all that it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _is_special(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _destination(path: Path) -> Path:
    with suppress(FileNotFoundError):
        path.stat()  # Raises for a loop of links or a name that is too long.
    return path.resolve()


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".gradcheck-doctor-{uuid.uuid4().hex}.tmp")


def _replace(path: Path, data: bytes) -> None:
    draft = _draft_beside(path)
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
