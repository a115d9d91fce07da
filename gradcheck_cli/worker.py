"""A worker process: one request in, its evidence out."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, cast, get_type_hints

import torch

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.messages import DescribeMachine, Failure, HeadStart, JournalLine, Machine, Reply, Request
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.pulse import Pulse


def _describe_machine(worker: WorkerState, request: DescribeMachine) -> Machine:
    count = torch.cuda.device_count() if request.with_gpus and torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    smallest = min((gpu.total_memory for gpu in gpus), default=0)
    return Machine(str(torch.__version__), tuple(gpu.name for gpu in gpus), smallest)


_PROBES = [_describe_machine, *(probe for check in CHECKS for probe in check.probes())]
_HANDLERS: dict[type, Callable[..., Any]] = {get_type_hints(probe)["request"]: probe for probe in _PROBES}


def answer(worker: WorkerState, request: Request[Reply]) -> Reply | Failure:
    worker.pulse.enter("probe")
    try:
        return cast(Reply, _HANDLERS[type(request)](worker, request))
    except (Exception, SystemExit) as error:
        return worker.failure(error)


def _open_gpu(index: int) -> None:
    """Through the driver alone, which leaves torch's allocator for the op to configure."""
    with contextlib.suppress(ImportError, RuntimeError):  # torch then opens it, or says why it cannot
        from cuda.bindings import driver

        driver.cuInit(0)
        error, device = driver.cuDeviceGet(index)
        if not error:
            driver.cuDevicePrimaryCtxRetain(device)


class _ImportWatch:
    """Finds no module. A call that is importing, as a custom_op's first one is, has not hung."""

    def __init__(self, pulse: Pulse, on_import: Callable[[str], None]) -> None:
        self._pulse, self._on_import = pulse, on_import
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._seen:
            self._seen.add(name)
            self._pulse.enter(self._pulse.stage)
            self._on_import(name)


def serve(channel: Connection, on_import: Callable[[str], None]) -> None:
    while isinstance(message := channel.recv(), HeadStart):
        _open_gpu(message.gpu)
    assignment, folder = message
    log = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, chain=True)
    # Crashes are expected here, and a core file of torch is gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    worker = WorkerState(assignment, Pulse(folder / "pulse"), lambda value: channel.send(JournalLine(value)))
    sys.meta_path.insert(0, _ImportWatch(worker.pulse, on_import))
    while True:
        try:
            request = channel.recv()
        except EOFError:
            return
        os.ftruncate(log, 0)
        reply = answer(worker, request)
        if not isinstance(reply, Failure):
            worker.release_cache()
        channel.send(reply)
