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

from gradcheck_cli.evidence.base import Entry, Failure, HeadStart, Reply, Request
from gradcheck_cli.probes import contract, engine, margins, measured, origin, repeat, stock, survey, witness
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.derivative import curve, measure
from gradcheck_cli.probes.memory import sweep
from gradcheck_cli.pulse import Pulse

_PROBES: tuple[Callable[[Bench, Any], Any], ...] = (
    survey.describe_machine,
    survey.take_survey,
    repeat.repeat,
    repeat.trace,
    origin.find_origin,
    contract.check_contract,
    witness.find_witnesses,
    measure.measure_derivative,
    curve.measure_step_curve,
    stock.run_stock,
    measured.try_replay,
    engine.judge_trials,
    margins.measure_margins,
    sweep.sweep_memory,
    sweep.replay,
)
_HANDLERS = {get_type_hints(probe)["request"]: probe for probe in _PROBES}


def answer(bench: Bench, request: Request[Reply]) -> Reply | Failure:
    bench.pulse.enter("probe")
    try:
        return cast(Reply, _HANDLERS[type(request)](bench, request))
    except (Exception, SystemExit) as error:
        return bench.failure(error)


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
    bench = Bench(assignment, Pulse(folder / "pulse"), lambda value: channel.send(Entry(value)))
    sys.meta_path.insert(0, _ImportWatch(bench.pulse, on_import))
    while True:
        try:
            request = channel.recv()
        except EOFError:
            return
        os.ftruncate(log, 0)
        reply = answer(bench, request)
        if not isinstance(reply, Failure):
            bench.release_cache()
        channel.send(reply)
