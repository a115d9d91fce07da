"""The folder through which a command and the processes of the user's code tell each other things."""

from __future__ import annotations

import fcntl
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradcheck_cli.system.disk import is_out_of_room

COMMAND = "command"  # the owner of the files that no process of the script's writes


@dataclass(frozen=True)
class Folder:
    """Files named "<owner>.<kind>". Each is written whole or not at all, so a crash loses nothing."""

    path: Path

    @classmethod
    def create(cls, path: Path) -> Folder:
        folder = cls(path)
        with folder._writing():
            path.mkdir(parents=True, exist_ok=True)
        folder.mark(COMMAND, "room")
        return folder

    def file(self, owner: int | str, kind: str) -> Path:
        return self.path / f"{owner}.{kind}"

    def owners(self, kind: str) -> list[str]:
        return sorted(file.stem for file in self.path.glob(f"*.{kind}"))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Marks a full disk by removing a file, which needs no room, and raises nothing in the script."""
        try:
            yield
        except FileNotFoundError:
            pass  # the command is over
        except OSError as error:
            if not is_out_of_room(error):
                raise
            self.file(COMMAND, "room").unlink(missing_ok=True)

    @property
    def ran_out_of_room(self) -> bool:
        return not self.has(COMMAND, "room")

    def mark(self, owner: int | str, kind: str) -> None:
        with self._writing():
            self.file(owner, kind).touch()

    def has(self, owner: int | str, kind: str) -> bool:
        return self.file(owner, kind).exists()

    def write(self, owner: int | str, kind: str, value: object) -> None:
        draft = self.file(owner, f"{kind}-draft{threading.get_native_id()}")
        with self._writing():
            draft.write_bytes(pickle.dumps(value))
            draft.replace(self.file(owner, kind))

    def read(self, owner: int | str, kind: str) -> Any:
        """Returns what was written, or None."""
        with suppress(FileNotFoundError):
            return pickle.loads(self.file(owner, kind).read_bytes())
        return None

    def append(self, owner: int | str, kind: str, text: str) -> None:
        with self._writing(), self.file(owner, kind).open("ab") as file:
            file.write(os.fsencode(text) + b"\0")

    def appended(self, owner: int | str, kind: str) -> list[str]:
        with suppress(FileNotFoundError):
            return list(map(os.fsdecode, self.file(owner, kind).read_bytes().split(b"\0")[:-1]))
        return []

    def hold(self, owner: int | str) -> None:
        """Locks the owner's file for as long as this process lives."""
        with self._writing():
            fcntl.lockf(os.open(self.file(owner, "life"), os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)

    def is_held(self, owner: int | str) -> bool:
        """Whether another process, which is still alive, holds that file."""
        try:
            with self.file(owner, "life").open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except (BlockingIOError, PermissionError):
            return True
        return False
