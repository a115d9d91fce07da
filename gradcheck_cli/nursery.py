"""The process from which workers are forked.

It imports torch once and never computes or touches CUDA, which keeps forking safe. Each worker has a
keeper for a parent, which reports how it ended and kills it if the session disappears.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import numpy.random  # noqa: F401 (numpy would import it lazily, in each worker)

from gradcheck_cli import worker
from gradcheck_cli.launching import kill_group
from gradcheck_cli.torch_internals import COMPILER, preload

_POLL_SECONDS = 0.01


def _fork(child: Callable[[], None]) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        child()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _work(channel_fd: int, lifeline: Connection, bell: socket.socket) -> None:
    def on_import(name: str) -> None:
        if name == COMPILER:
            bell.send(b"!")

    lifeline.close()
    os.setpgid(0, 0)
    worker.serve(Connection(channel_fd), on_import)


def _keep(control: socket.socket, bell: socket.socket, channel_fd: int, lifeline_fd: int) -> None:
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline = Connection(lifeline_fd)
    pid = _fork(partial(_work, channel_fd, lifeline, bell))
    os.close(channel_fd)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
        lifeline.send(pid)
        while not select.select([lifeline], [], [], _POLL_SECONDS)[0]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                lifeline.send(os.waitstatus_to_exitcode(status))
                break
    kill_group(pid)
    with contextlib.suppress(OSError):
        os.waitpid(pid, 0)


def _import_and_freeze(load: Callable[[], object]) -> None:
    """Runs imports, and keeps their objects from the collector, which would copy their pages in each fork."""
    gc.disable()
    load()
    gc.freeze()
    gc.enable()


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _import_and_freeze(preload)
    ear, bell = socket.socketpair()
    while True:
        if ear in select.select([control, ear], [], [])[0]:
            ear.recv(1)
            # Some op has wanted it, as a custom_op does, so later workers are spared the import.
            _import_and_freeze(partial(importlib.import_module, COMPILER))
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not descriptors:
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _fork(partial(_keep, control, bell, *descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
