"""The parent of the user's script. It adopts every orphan, so no process outlives it.

It acts alike whether the command asks it to stop or dies, since it hears both as the end of a pipe.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gradcheck_cli.supervision import writes
from gradcheck_cli.supervision.folder import Folder
from gradcheck_cli.supervision.program import Program, Task, is_janitor
from gradcheck_cli.system.launching import TASK_VARIABLE, kill_group
from gradcheck_cli.system.processes import (
    adopt_orphans,
    command_line,
    descendants,
    end_descendants,
    is_working,
)

_POLL_SECONDS = 0.02
_SECONDS_FOR_JANITORS = 1.0
_SECONDS_TO_DIE = 10.0


class _Keeper:
    def __init__(self, command: Connection, folder: Folder, name: str, program: Program, task: Task) -> None:
        self._command, self._folder, self._name, self._task = command, folder, name, task
        folder.hold(name)
        folder.write(name, "process", os.getpid())
        folder.write(name, "task", task)
        path = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
        ours = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            TASK_VARIABLE: f"{sys.prefix}\n{folder.file(name, 'task')}",
        }
        words = [sys.executable, "-u", *program.name_words, *program.arguments]
        self._script = subprocess.Popen(words, env=os.environ | ours, start_new_session=True)
        self._has_ended = False

    def _tell(self, message: object) -> None:
        with suppress(OSError):
            self._command.send(message)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._script.pid:
                    self._has_ended = True
                    self._tell((ended[0], os.waitstatus_to_exitcode(ended[1])))

    def _await_command(self) -> None:
        while not self._command.poll(_POLL_SECONDS):
            self._reap()
        with suppress(EOFError, OSError):
            self._command.recv()

    def _ours(self) -> set[int]:
        """Returns the processes that serve the command after the script has ended."""
        return set(map(int, self._folder.owners("spared")))

    def _unfinished(self, waited: float) -> list[str]:
        """Returns words for each piece of work that the stop should still wait for."""
        processes = descendants(os.getpid(), self._ours())
        residents = {process for process in processes if self._folder.is_held(process)}
        busy = [process for process in residents if not self._folder.has(process, "stopped")]
        # A resident waits for its own writes, unless native code keeps it from running.
        others = {
            child: parent for child, parent in processes.items() if child not in residents or child in busy
        }
        files = writes.written_by_children(others, self._task.ignored_files)
        given_up = self._folder.appended(self._name, "unfinished")
        work = [f"writing {path}" for path in files if f"writing {path}" not in given_up]
        if waited < writes.PATIENCE and busy:
            work.append("closing its files")
        if waited < _SECONDS_FOR_JANITORS and any(map(is_working, others)):
            work.append("a child process")
        return work

    def _stop(self) -> None:
        """Tells the residents to stop, waits for their writes, and kills the script's processes."""
        self._reap()
        was_running = not self._has_ended
        self._folder.mark(self._name, "stop")
        if self._folder.ran_out_of_room:  # so the mark may be missing, and giving up the lock says the same
            self._folder.file(self._name, "life").unlink(missing_ok=True)
        for work in writes.wait_for(self._unfinished, self._task.patience + 1):
            self._folder.append(self._name, "unfinished", work)
        janitors = {process for process in descendants(os.getpid()) if is_janitor(command_line(process))}
        self._end_all(self._ours() | janitors)
        kill_group(self._script.pid)  # all that can be done without /proc
        self._wait_until_gone(self._ours(), _SECONDS_FOR_JANITORS)
        self._end_all(self._ours())
        for path in self._folder.appended(self._name, "temporary") if was_running else ():
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                Path(path).unlink()

    def _end_all(self, sparing: set[int]) -> None:
        end_descendants(os.getpid(), sparing)
        self._wait_until_gone(sparing, _SECONDS_TO_DIE)

    def _wait_until_gone(self, sparing: set[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while descendants(os.getpid(), sparing) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)

    def keep(self) -> None:
        """Waits for the command's first message to stop the script, and for its second to end the rest."""
        self._await_command()
        self._stop()
        self._tell(None)
        self._await_command()
        self._end_all(set())
        self._reap()


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, the script does not inherit this
    adopt_orphans()
    command = Connection(int(sys.argv[1]))
    parent = os.getppid()
    try:
        folder, name, program, task, owns_folder = command.recv()
    except EOFError:
        return
    _Keeper(command, folder, name, program, task).keep()
    if owns_folder and os.getppid() != parent:  # the command was killed
        shutil.rmtree(folder.path, ignore_errors=True)
