"""The command's handle on one run of the user's script."""

from __future__ import annotations

import os
import signal
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

from gradcheck_cli.isolation.protection import cache_folders
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.program import Program, Task
from gradcheck_cli.supervision.writes import files_written
from gradcheck_cli.system.disk import DiskFull, is_full
from gradcheck_cli.system.launching import start_python

_STDOUT, _STDERR = 1, 2
_FIRST_NOTICE = 10.0  # seconds; then at each doubling


class Running:
    """One run of the script, started as by `python` but printing to stderr. Leaving the context ends it."""

    def __init__(self, program: Program, folder: Folder, task: Task, *, owns_folder: bool = True) -> None:
        self.folder, self._name = folder, uuid.uuid4().hex
        own_output = [os.path.realpath(f"/dev/fd/{each}") for each in (_STDOUT, _STDERR)]
        ours = (os.path.realpath(folder.path), "/dev/", "/proc/", *cache_folders(), *own_output)
        self._task = replace(task, ignored_files=ours)
        self._started, self._next_notice = time.time(), _FIRST_NOTICE
        self.exit_code: int | None = None  # once the script has ended by itself
        self._process: int | None = None
        self._is_stopped = False
        self._keeper_line, theirs = Pipe()
        with theirs:
            self._keeper = start_python(
                "gradcheck_cli.supervision.keeper",
                [theirs.fileno()],
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
            )
        self._keeper_line.send((folder, self._name, program, self._task, owns_folder))

    def __enter__(self) -> Running:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            self._keeper_line.close()
        self._keeper.wait()

    def poll(self, seconds: float) -> bool:
        """Waits this long at most, and returns whether the script has ended."""
        if self.exit_code is not None:
            time.sleep(seconds)
        elif self._keeper_line.poll(seconds):
            self._process, self.exit_code = self._keeper_line.recv()
        return self.exit_code is not None

    def say_if_slow(self, awaited: str) -> None:
        """Says at doubling intervals that the script has yet to make its first step or check."""
        if (seconds := time.time() - self._started) >= self._next_notice:
            self._next_notice *= 2
            message = f"The script has not reached its first {awaited} after {seconds:.0f} s. Still waiting."
            print(message, file=sys.stderr, flush=True)

    def stop(self) -> None:
        """Stops the script. Returns once its writes have finished and its processes are gone."""
        if self._is_stopped:
            return
        self._is_stopped = True
        with suppress(OSError, EOFError):
            self._keeper_line.send("stop")
            while self._keeper_line.recv() is not None:
                pass
        for warning in self.cut_short():
            print(warning, file=sys.stderr)

    def check_health(self) -> None:
        """Raises if our own code in one of the script's processes has failed."""
        if self.folder.has(COMMAND, "broken"):
            raise RuntimeError("the watcher beside the script failed; see the error above")

    @property
    def full_disk(self) -> DiskFull | None:
        failed_of_it = self.exit_code and is_full(self.folder.path)
        return DiskFull() if self.folder.ran_out_of_room or failed_of_it else None

    def error_in(self, process: int | None = None) -> str | None:
        """Returns the exception that ended that process, or else the script's own."""
        error: str | None = self.folder.read(process or self._process or 0, "error")
        return error

    def cut_short(self) -> list[str]:
        """Returns a sentence on each piece of work that the stop could not wait for."""
        works = dict.fromkeys(self.folder.appended(self._name, "unfinished"))
        return [
            f"The wait ran out before the script had finished {work}, so what it wrote may be incomplete."
            for work in works
        ]

    def files_written(self) -> list[Path]:
        named = self.folder.appended(self._name, "written")
        return files_written(named, self._started, self._task.ignored_files)


def describe_exit(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
