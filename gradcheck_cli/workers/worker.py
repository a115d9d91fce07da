"""A worker process: one request in, its evidence out."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, cast, get_type_hints

import torch

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.isolation.exclusive import exclusive_gpus
from gradcheck_cli.isolation.gpu_workers import ListLateImports
from gradcheck_cli.isolation.messages import (
    Assignment,
    Briefing,
    DescribeMachine,
    Failure,
    JournalLine,
    Machine,
    Reassign,
    Reply,
    Request,
)
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.ops.holders import LIBRARIES
from gradcheck_cli.ops.load import family_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.system.environment import set_driver_variables
from gradcheck_cli.workers.residue import find_residue

Probe = Callable[[WorkerState, Any], Any]

_STDOUT, _STDERR = 1, 2


def _describe_machine(worker: WorkerState, request: DescribeMachine) -> Machine:
    count = 0
    if request.with_gpus and torch.cuda.is_available():
        torch.cuda.init()
        # One for each device that CUDA can open. Under MIG, `device_count` may count whole cards.
        count = len(torch.cuda.default_generators)
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    smallest = min((gpu.total_memory for gpu in gpus), default=0)
    exclusive = exclusive_gpus(count) if count and not torch.version.hip else frozenset()
    return Machine(str(torch.__version__), tuple(gpu.name for gpu in gpus), smallest, exclusive)


def _reassign(worker: WorkerState, request: Reassign) -> bool:
    worker.let_go()
    if (wanted := request.assignment) is None or not worker.family:
        return bool(worker.family)
    if (family_of(wanted), wanted.device) != (worker.family, worker.assignment.device):
        return False
    worker.assignment = wanted
    return True


def _list_late_imports(worker: WorkerState, request: ListLateImports) -> tuple[str, ...]:
    packages = {name.partition(".")[0] for name in worker.late_imports}
    return () if packages <= LIBRARIES else tuple(worker.late_imports)


def _by_request(probes: Iterable[Probe]) -> dict[type, Probe]:
    return {get_type_hints(probe)["request"]: probe for probe in probes}


_PROBES = _by_request([_describe_machine, _reassign, _list_late_imports, find_residue])
_PROBES |= _by_request(probe for check in CHECKS for probe in check.probes())


def _probe_for(kind: type) -> Probe:
    """Returns the probe for a kind of request. One that no check makes has its `probes` module beside it."""
    if kind not in _PROBES:
        _PROBES.update(_by_request(importlib.import_module("..probes", kind.__module__).PROBES))
    return _PROBES[kind]


def answer(worker: WorkerState, request: Request[Reply]) -> Reply | Failure:
    """Runs the request's probe in this process."""
    worker.pulse.enter("probe")
    try:
        return cast(Reply, _probe_for(type(request))(worker, request))
    except (Exception, SystemExit) as error:
        return worker.failure(error)


def _open_gpu(index: int) -> None:
    """Makes the GPU's context through the driver, which leaves torch's allocator for the op to configure."""
    if torch.version.hip:
        return
    with contextlib.suppress(ImportError, RuntimeError):  # torch then opens it, or says why it cannot
        from cuda.bindings import driver

        driver.cuInit(0)
        error, device = driver.cuDeviceGet(index)
        if not error:
            driver.cuDevicePrimaryCtxRetain(device)


class _ImportWatch:
    """Notes each import, and finds no module. A call that is importing has not hung."""

    def __init__(self, state: WorkerState, on_import: Callable[[str], None]) -> None:
        self._state, self._on_import = state, on_import
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._seen:
            self._seen.add(name)
            state, stage, package = self._state, self._state.pulse.stage, name.partition(".")[0]
            state.pulse.enter(stage)
            if stage in ("forward", "backward") and package not in sys.stdlib_module_names:
                state.late_imports.append(name)
            self._on_import(name)


def become_worker() -> int:
    """Sets the process up, before an op's imports may choose otherwise. Returns torch's thread count."""
    # Crashes are expected here, and a core file of torch is gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    return torch.get_num_threads()


def serve(
    channel: Connection,
    threads: int,
    import_op: Callable[[Assignment], bool] = lambda assignment: False,
    on_import: Callable[[str], None] = lambda name: None,
) -> None:
    """Answers requests until the channel closes. `import_op` says whether each worker must repeat it."""
    briefing: Briefing = channel.recv()
    if briefing.driver_variables is not None:
        set_driver_variables(briefing.driver_variables)
    log = os.open(briefing.folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, _STDOUT)
    os.dup2(log, _STDERR)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, chain=True)
    pulse = Pulse(briefing.folder / "pulse")
    state = WorkerState(briefing.assignment, pulse, lambda value: channel.send(JournalLine(value)))
    state.threads = threads
    watch = _ImportWatch(state, on_import)
    sys.meta_path.insert(0, watch)
    try:
        _answer_all(channel, state, log, _get_ready(state, briefing, import_op))
    finally:  # a template leaves from the imports
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watch]


def _get_ready(
    state: WorkerState, briefing: Briefing, import_op: Callable[[Assignment], bool]
) -> Failure | None:
    """Makes the op's imports, and returns their failure if any."""
    state.pulse.enter("load")
    try:
        state.family = family_of(state.assignment)
        state.imports_unshared = import_op(state.assignment)
    except (Exception, SystemExit) as error:
        return state.failure(error)
    for name in briefing.imports:
        with contextlib.suppress(Exception):  # the op's own import of it then fails in its proper place
            importlib.import_module(name)
    if briefing.opens_gpu and state.device.type == "cuda":
        _open_gpu(state.device.index or 0)
    return None


def _answer_all(channel: Connection, state: WorkerState, log: int, import_failure: Failure | None) -> None:
    """The first request gets any failure of the imports, and keeps what they printed."""
    with contextlib.suppress(EOFError):
        request = channel.recv()
        reply = import_failure or answer(state, request)
        while True:
            if not isinstance(reply, Failure):
                state.release_cache()
            channel.send(reply)
            request = channel.recv()
            os.ftruncate(log, 0)
            reply = answer(state, request)
