"""The session's handle on the process that forks workers."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from gradcheck_cli.isolation.forking import short_address
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.system.disk import DiskFull, is_full
from gradcheck_cli.system.environment import driver_variables
from gradcheck_cli.system.launching import SCRATCH_VARIABLE, start_python
from gradcheck_cli.system.processes import end_descendants

_STARTS = 3
_OUTPUT_LENGTH = 2000  # enough for the end of a traceback
_POLL_SECONDS = 0.05
_DEFAULT_ENVIRONMENT = {
    # Idle OpenMP threads that spin for long starve other workers. Those that sleep wake too late to race.
    "GOMP_SPINCOUNT": "50000",
    # Torch sets this as it starts CUDA, which is too late for a worker with a head start.
    "CUDA_MODULE_LOADING": "LAZY",
    # Otherwise glibc hands each freed Jacobian back to the system, and the next one faults in page by page.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


class ForkServerError(RuntimeError):
    """No worker can be started, most often because torch does not import."""


class Stopped(Exception):
    """The run was interrupted."""


class Forked(NamedTuple):
    pid: int
    channel: Connection
    lifeline: Connection  # on which the worker's exit code arrives


class ForkServer:
    def __init__(self, root: Path | None = None) -> None:
        """Its scratch folder lies in `root`, if given, where even a protected worker may write."""
        self.driver_variables = driver_variables()
        self._lock = threading.Lock()
        self._folder = tempfile.TemporaryDirectory(
            prefix="gradcheck-doctor-", dir=root, ignore_cleanup_errors=True
        )
        self.scratch = Path(self._folder.name)
        self._log = self.scratch / "fork_server.log"
        self._environment = _DEFAULT_ENVIRONMENT | os.environ | {SCRATCH_VARIABLE: str(root or self.scratch)}
        self.stopping = threading.Event()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            self._process = start_python(
                "gradcheck_cli.workers.fork_server",
                [theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                pass_fds=[theirs.fileno()],
            )

    def fork(self, assignment: Assignment) -> Forked:
        """Starts a worker. A fork server that has died is started again."""
        if template := assignment.source.template:
            return self._fork_from(template, assignment)
        with self._lock:
            for _ in range(_STARTS):
                try:
                    return self._ask_for_worker(self._control, assignment)
                except (OSError, EOFError):
                    output = self._log.read_text(errors="replace")
                    if is_full(self.scratch, output):
                        raise DiskFull from None
                    self._stop()
                    self._start()
        raise ForkServerError(f"could not start a worker process:\n{output[-_OUTPUT_LENGTH:]}")

    def _fork_from(self, template: Path, assignment: Assignment) -> Forked:
        try:
            with socket.socket(socket.AF_UNIX) as line, short_address(template) as address:
                line.connect(address)
                return self._ask_for_worker(line, assignment)
        except (OSError, EOFError) as error:
            raise ForkServerError(f"the fork of your process that held the call has ended: {error}") from None

    def _ask_for_worker(self, parent: socket.socket, assignment: Assignment) -> Forked:
        channel, their_channel = Pipe()
        lifeline, their_lifeline = Pipe()
        with their_channel, their_lifeline:
            socket.send_fds(parent, [b"w"], [their_channel.fileno(), their_lifeline.fileno()])
        lifeline.send(assignment)  # by which the fork server finds a process that has made the op's imports
        while not lifeline.poll(_POLL_SECONDS):
            if self.stopping.is_set():
                raise Stopped
        return Forked(lifeline.recv(), channel, lifeline)

    def _stop(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stopping.set()
        with self._lock:
            if self._process.poll() is None:
                end_descendants(self._process.pid)  # it has adopted whatever an op left running
            self._stop()
        self._folder.cleanup()
