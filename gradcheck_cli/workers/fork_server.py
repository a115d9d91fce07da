"""The processes from which workers are forked.

The fork server imports torch once and never computes or touches CUDA, so forking it is safe. A worker that is
still safe to fork after its op's imports leaves a copy of itself: the template for that family of ops.
Each worker has a keeper for a parent, which reports how it ended and kills it if the session disappears.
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
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy.random  # noqa: F401 (numpy would import it lazily, in each worker)

from gradcheck_cli.isolation.forking import can_inspect, has_threads, holds_gpu, shared_with_forks
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.ops.load import family_of, import_for
from gradcheck_cli.system.launching import kill_group
from gradcheck_cli.system.processes import adopt_orphans, end_descendants
from gradcheck_cli.torch_internals import COMPILER, preload
from gradcheck_cli.workers.worker import become_worker, serve

_POLL_SECONDS = 0.01
_MOST_TEMPLATES = 8  # each holds its imports in memory
_LONGEST_MESSAGE = 64
_PLAIN, _WITH_COMPILER = b"w", b"c"


class _BecameTemplate(BaseException):
    """Unwinds a worker's copy, so that templates made from templates do not deepen the stack."""


def _receive(source: socket.socket, size: int) -> tuple[bytes, list[int]]:
    message, descriptors, _, _ = socket.recv_fds(source, size, 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return message, descriptors


def _keep(pid: int, lifeline: Connection) -> NoReturn:
    """Is a worker's keeper: sends its id and later its exit code, or kills it if the session hangs up."""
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
    os._exit(0)


def _fork_worker(descriptors: list[int], private: Sequence[socket.socket]) -> Connection | None:
    """Returns the channel in the new worker, and None in this process, which alone keeps `private` open."""
    if os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        return None
    for each in private:
        each.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel, lifeline = Connection(descriptors[0]), Connection(descriptors[1])
    if pid := os.fork():
        channel.close()
        _keep(pid, lifeline)
    lifeline.close()
    os.setpgid(0, 0)
    return channel


def _import_and_freeze(load: Callable[[], object]) -> None:
    """Runs imports, and keeps their objects from the collector, which would copy their pages in each fork."""
    gc.disable()
    load()
    gc.freeze()
    gc.enable()


def _read_family(lifeline: int) -> bytes:
    """Returns the family of the op that a worker is wanted for. One that cannot be read has none."""
    with contextlib.suppress(Exception), Connection(os.dup(lifeline)) as connection:
        assignment = connection.recv()
        return family_of(assignment) if can_inspect() else b""
    return b""


def _run_server(control: socket.socket, news: socket.socket) -> tuple[Connection, bytes]:
    """Returns only in a new worker: its channel, and its op's family."""
    templates: dict[bytes, socket.socket] = {}  # by family, the last one used at the end
    while True:
        if news in select.select([control, news], [], [])[0]:
            _take_news(news, templates)
            continue
        _, descriptors = _receive(control, 1)
        if not descriptors:
            end_descendants(os.getpid())  # the session was killed
            os._exit(0)
        family = _read_family(descriptors[1])
        if (template := templates.pop(family, None)) and _hand_over(template, descriptors):
            templates[family] = template
        elif channel := _fork_worker(descriptors, [control, news, *templates.values()]):
            return channel, family


def _take_news(news: socket.socket, templates: dict[bytes, socket.socket]) -> None:
    """Takes a worker's news: its family's template, or else that it has imported torch's compiler."""
    family, descriptors = _receive(news, _LONGEST_MESSAGE)
    if not descriptors:
        _import_and_freeze(partial(importlib.import_module, COMPILER))  # which spares later workers
        return
    if family in templates:
        templates.pop(family).close()
    templates[family] = socket.socket(fileno=descriptors[0])
    if len(templates) > _MOST_TEMPLATES:
        templates.pop(next(iter(templates))).close()


def _hand_over(template: socket.socket, descriptors: list[int]) -> bool:
    """Has the template fork the worker. Returns False if it has died."""
    try:
        socket.send_fds(template, [_WITH_COMPILER if COMPILER in sys.modules else _PLAIN], descriptors)
    except OSError:
        template.close()
        return False
    for descriptor in descriptors:
        os.close(descriptor)
    return True


def _run_template(control: socket.socket) -> Connection:
    """Returns only in a new worker. Nothing is frozen, since probes find generators through the collector."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        kind, descriptors = _receive(control, 1)
        if not descriptors:
            os._exit(0)
        if kind == _WITH_COMPILER:
            with contextlib.suppress(Exception):
                importlib.import_module(COMPILER)
        if channel := _fork_worker(descriptors, [control]):
            return channel


def _import_and_share(to_server: socket.socket, family: bytes, assignment: Assignment) -> bool:
    """Makes the op's imports, and leaves a template if any is new. Returns True if that was not safe."""
    if not family:
        return False  # its first probe imports it
    modules, shared = len(sys.modules), shared_with_forks()
    import_for(assignment.source)
    if len(sys.modules) == modules:
        return False
    unfit = threading.active_count() > 1 or holds_gpu(now := shared_with_forks()) or now - shared
    return bool(unfit) or not _leave_template(to_server, family)


def _leave_template(to_server: socket.socket, family: bytes) -> bool:
    """Forks a copy of this worker and offers it to the fork server. Returns whether that was safe."""
    with contextlib.suppress(OSError, ValueError):  # the family then does without
        sys.stdout.flush()
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            ours.close()
            raise _BecameTemplate(theirs)
        with ours, theirs:
            if not has_threads():
                os.setpgid(pid, pid)  # it outlives this worker, and ends when the fork server lets go
                socket.send_fds(to_server, [family], [ours.fileno()])
                return True
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return False


def _work(channel: Connection, family: bytes, to_server: socket.socket) -> None:
    """Serves as a worker. Its copy that became a template returns here, and forks the family's next ones."""

    def on_import(name: str) -> None:
        if name == COMPILER:
            with contextlib.suppress(OSError):
                to_server.send(_WITH_COMPILER)

    threads = become_worker()
    while True:
        try:
            return serve(channel, threads, partial(_import_and_share, to_server, family), on_import)
        except _BecameTemplate as became:
            channel.close()
            (control,) = became.args
        channel = _run_template(control)


def fork_worker_here(descriptors: list[int], private: Sequence[socket.socket]) -> None:
    """Forks a worker from a process that is no fork server, and already holds the op."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with Connection(os.dup(descriptors[1])) as lifeline:
        lifeline.recv_bytes()  # the assignment, by which a fork server would choose a template
    if channel := _fork_worker(descriptors, private):
        try:
            serve(channel, become_worker())
        finally:
            os._exit(0)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    adopt_orphans()
    _import_and_freeze(preload)
    news, to_server = socket.socketpair(type=socket.SOCK_DGRAM)
    try:
        _work(*_run_server(control, news), to_server)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
