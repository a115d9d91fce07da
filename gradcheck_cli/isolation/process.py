"""One worker process: sends it a request, and turns its hang or death into a Failure."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import pickle
import shutil
import signal
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast

from gradcheck_cli.isolation.fork_server import ForkServer, Stopped
from gradcheck_cli.isolation.messages import Assignment, Briefing, Failure, JournalLine, Reply, Request, Stage
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.system.disk import DiskFull, is_full, is_out_of_room
from gradcheck_cli.system.environment import driver_variables
from gradcheck_cli.system.frames import user_frame_in_dump
from gradcheck_cli.system.launching import kill_group

_POLL_SECONDS = 0.05
_LONGEST_TICK = 1.0  # seconds that one poll may count, so that time suspended is not held against the op
_SECONDS_TO_PRINT_STACK = 1.0  # a hung worker's stack gives the finding its line
_SECONDS_TO_EXIT = 30  # a worker's channel may close well before its process ends
_SECONDS_TO_DIE = 5.0  # an interrupted run waits for its workers, so that it leaves nothing behind
_SECONDS_TO_FREE_GPU = 60.0
_OUTPUT_BYTES = 16_000
CPP_WHAT = "  what():  "  # libstdc++ prints this before the message of an uncaught exception
_WHAT_BYTES = 2_000  # kept of an uncaught C++ exception that lies further back
# The op's timeout is for one call. Importing it may compile it, and our own work may be large.
_LEAST_PATIENCE: dict[Stage, float] = {"load": 900.0, "inputs": 30.0, "probe": 60.0}
_SENT_FROM_OUTSIDE = {"SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"}


class OutOfTime(BaseException):
    """The op's budget has run out. It is no Exception, so that nothing takes it for an error of the op's."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def last_words(log: Path) -> bytes:
    """Returns the end of a log, after any uncaught C++ exception that its stack trace has pushed out."""
    with log.open("rb") as file:
        start = log.stat().st_size - _OUTPUT_BYTES
        if start <= 0:
            return file.read(_OUTPUT_BYTES)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            what = text.rfind(CPP_WHAT.encode())
            if what < 0 or what + _WHAT_BYTES >= start:
                return text[min(what, start) if what >= 0 else start :]
            return text[what : what + _WHAT_BYTES] + b"\n" + text[start:]


class WorkerProcess:
    def __init__(
        self,
        fork_server: ForkServer,
        assignment: Assignment,
        timeout: float,
        imports: tuple[str, ...] = (),
        opens_gpu: bool = False,
    ) -> None:
        self._stopping, self.timeout = fork_server.stopping, timeout
        try:
            self._folder = Path(tempfile.mkdtemp(dir=fork_server.scratch))
            self._pulse = Pulse(self._folder / "pulse")
            self._log = self._folder / "output"
            self._log.touch()
        except OSError as error:
            raise DiskFull if is_out_of_room(error) else error from None
        self.pid, self._channel, self._lifeline = fork_server.fork(assignment)
        variables = driver_variables()
        changed = None if variables == fork_server.driver_variables else variables
        self._send(Briefing(assignment, self._folder, changed, imports, opens_gpu))

    def ask(self, request: Request[Reply], deadline: float = math.inf) -> Reply | Failure:
        """Raises OutOfTime at the deadline. The worker is then still busy, and fit only to be closed."""
        journal: list[Any] = []
        self._send(request)
        reply = self._await_reply(journal, deadline)
        if not isinstance(reply, Failure):
            return cast(Reply, reply)
        if is_full(self._folder, reply.message):
            raise DiskFull
        output = last_words(self._log).decode(errors="replace")
        location = reply.location or user_frame_in_dump(output)
        return replace(reply, output=output, location=location, journal=tuple(journal))

    def _send(self, message: object) -> None:
        # If the worker is dead, waiting for the reply finds out why.
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def _await_reply(self, journal: list[Any], deadline: float) -> Any:
        """Collects the journal until the reply comes, the worker dies or its pulse stands still."""
        beats, still_for, last = self._pulse.beats, 0.0, time.monotonic()
        while not self._stopping.is_set():
            ready = wait([self._channel, self._lifeline], _POLL_SECONDS)
            if self._channel in ready:
                try:
                    message = self._channel.recv()
                except (EOFError, OSError, pickle.UnpicklingError):
                    return self._death()
                if not isinstance(message, JournalLine):
                    return message
                journal.append(message.value)
            elif ready:
                return self._death()
            now = time.monotonic()
            still_for = still_for + min(now - last, _LONGEST_TICK) if self._pulse.beats == beats else 0.0
            beats, last = self._pulse.beats, now
            stage = self._pulse.stage
            patience = max(self.timeout, _LEAST_PATIENCE.get(stage, 0.0))
            if still_for > patience:
                return self._hang(stage, patience)
            if now >= deadline:
                raise OutOfTime
        raise Stopped

    def _hang(self, stage: Stage, patience: float) -> Failure:
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGUSR1)  # prints the stack and ends the worker
        self._lifeline.poll(_SECONDS_TO_PRINT_STACK)
        return Failure("timeout", stage, f"no return after {patience:g} s")

    def _death(self) -> Failure:
        """Returns the failure for a worker that has ended, from the exit code that its keeper sends."""
        stage, code = self._pulse.stage, -signal.SIGKILL
        with contextlib.suppress(EOFError, OSError):  # the keeper itself was killed
            if self._lifeline.poll(self.timeout + _SECONDS_TO_EXIT):
                code = self._lifeline.recv()
        if code >= 0:
            return Failure("exit", stage, f"the process exited with status {code}")
        name = signal.Signals(-code).name
        message = f"{name} ({signal.strsignal(-code)})"
        return Failure("killed" if name in _SENT_FROM_OUTSIDE else "signal", stage, message, name)

    def close(self, *, wait: bool = False) -> None:
        """Kills the worker with all that it started. With `wait`, returns only once it is gone."""
        kill_group(self.pid)
        if wait or self._stopping.is_set():
            self._lifeline.poll(_SECONDS_TO_DIE if self._stopping.is_set() else _SECONDS_TO_FREE_GPU)
        self._channel.close()
        self._lifeline.close()
        shutil.rmtree(self._folder, ignore_errors=True)
