"""A fork of the user's process, parked at a call. Workers forked from it have all that the call had.

So nothing of the user's is run again to get the call back. The fork cannot change their files, and it ends
when its socket is removed.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import select
import signal
import socket
import stat
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

import torch

from gradcheck_cli.capture.calls import Ending
from gradcheck_cli.capture.live.factory import INHERITED, inherited
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.isolation.forking import can_inspect, holds_gpu, shared_with_forks, short_address
from gradcheck_cli.isolation.protection import protect_for_good
from gradcheck_cli.supervision.folder import Folder
from gradcheck_cli.system.launching import OUR_FORKING_THREAD
from gradcheck_cli.system.processes import open_files

_POLL_SECONDS = 0.05
_TRY = b"t"


def take(call: LiveCall, address: Path, root: Path, *, for_errand: bool = False) -> bool:
    """Leaves a snapshot that listens at `address`, and may write under `root`. Returns whether it did.

    One `for_errand` ends with this process, since nobody else would remove its socket. It is also tried with
    a GPU's driver open, since an errand that fails there costs nothing.
    """
    # Neither CUDA nor autograd's threads for a GPU survive a fork.
    if (
        not can_inspect()
        or torch.cuda.is_initialized()
        or (not for_errand and holds_gpu(shared_with_forks()))
    ):
        return False
    needs = [address, Path(f"/proc/{os.getpid()}")] if for_errand else [address]
    settings = TorchSettings.now()

    def fork() -> None:
        with contextlib.suppress(OSError):
            if not (child := os.fork()):
                _detach(call, settings, needs, root)
            os.waitpid(child, 0)

    # OpenMP's pool of threads, which a fork would wait for in vain, belongs to the thread that used it.
    thread, was_collecting = threading.Thread(target=fork, name=OUR_FORKING_THREAD), gc.isenabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that other threads may hold locks, which `works` finds out
        gc.disable()  # or the fork might finalize the user's garbage before its files are protected
        try:
            with contextlib.suppress(RuntimeError):  # Python refuses a thread at exit
                thread.start()
                thread.join()
        finally:
            if was_collecting:
                gc.enable()
    return address.exists()


def release(address: Path) -> None:
    address.unlink(missing_ok=True)


def works(address: Path, observed: Ending, seconds: float) -> bool:
    """Whether the user's check runs in a fork, which lacks their other threads and their sockets."""
    with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(OSError):
        line.settimeout(seconds)
        with short_address(address) as name:
            line.connect(name)
        line.send(_TRY)
        raised = line.recv(2**12).decode(errors="replace")
        return not raised or observed.message.startswith(raised)
    return False


def _detach(call: LiveCall, settings: TorchSettings, needs: list[Path], root: Path) -> NoReturn:
    """Forks again, so that the snapshot is no child of the user's. It lasts while all of `needs` exist."""
    address = needs[0]
    try:
        os.setsid()
        _let_go_of_the_process()
        protect_for_good(root)
        listener = socket.socket(socket.AF_UNIX)
        with short_address(address) as name:
            listener.bind(name)
        listener.listen()
        if snapshot := os.fork():
            Folder(address.parent).mark(snapshot, "spared")
        else:
            INHERITED.append((call, settings))
            gc.enable()
            _serve(listener, needs)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _let_go_of_the_process() -> None:
    """Drops the user's signal handlers, tracers and descriptors, which a fork would share with them."""
    faulthandler.disable()
    sys.settrace(None)
    sys.setprofile(None)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP):  # which the pytest plugin listens for
        faulthandler.unregister(number)
    for each in signal.valid_signals():
        if callable(signal.getsignal(each)):
            signal.signal(each, signal.SIG_DFL)
    readable = {file.descriptor: file for file in open_files(os.getpid()) if not file.is_written}
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISDIR(os.fstat(descriptor).st_mode):
                continue
            if descriptor > 2 and descriptor in readable:
                own = os.open(readable[descriptor].path, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            os.dup2(own, descriptor)
            os.close(own)
    sys.stdout, sys.stderr = (open(each, "w", 1, "utf-8", closefd=False) for each in (1, 2))  # noqa: SIM115


def _serve(listener: socket.socket, needs: list[Path]) -> None:
    """Forks a worker, or a trial of the user's check, for each request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while all(path.exists() for path in needs):
        if select.select([listener], [], [], _POLL_SECONDS)[0]:
            with listener.accept()[0] as line:
                message, descriptors, _, _ = socket.recv_fds(line, 1, 2)
                if message == _TRY and not os.fork():
                    _try_own_check(line)
                elif descriptors:
                    from gradcheck_cli.workers import fork_server as fork_server  # which imports every probe

                    fork_server.fork_worker_here(descriptors, [listener, line])
    os.killpg(0, signal.SIGKILL)  # with any try that hangs


def _try_own_check(line: socket.socket) -> NoReturn:
    """Makes the user's check, and sends back the name of any error that is not gradcheck's own verdict."""
    try:
        inherited().run_own_check(None)
    except Exception as error:
        if type(error).__name__ != "GradcheckError":
            line.send(f"{type(error).__name__}:".encode())
    finally:
        os._exit(0)
