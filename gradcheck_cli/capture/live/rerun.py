"""Gets a call back by running its script or test again, as far as that call.

The run is in a thread that is then parked for good, so no `with` block is left and no fixture torn down.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import queue
import signal
import tempfile
import threading
from collections.abc import Callable
from typing import NoReturn
from unittest import mock

import torch
from filelock import FileLock

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem, RerunCall, Script
from gradcheck_cli.capture.live.ambient import Ambient, restore_generators
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.live.recorder import Recorder
from gradcheck_cli.capture.live.script import run_script
from gradcheck_cli.ops.errors import SetupError

_Arrival = tuple[LiveCall, Ambient] | BaseException


def rerun(source: RerunCall) -> tuple[LiveCall, Ambient]:
    log = CallLog(source.log)
    recorder = Recorder(log)
    arrivals: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
    # The worker is killed in the end, so what the run leaves behind goes where it will be removed.
    tempfile.tempdir = tempfile.mkdtemp(dir=log.folder)

    def park(arrival: _Arrival) -> NoReturn:
        arrivals.put(arrival)
        while True:
            threading.Event().wait()

    def handle(call: LiveCall) -> bool:
        key = recorder.next_key()
        if key == source.key:
            park((call, Ambient.now()))
        return recorder.skip(key) or call.run_stock()

    def run() -> None:
        missed = SetupError(f"a second run did not come to the check at {source.key.site}")
        try:
            if isinstance(source.origin, Script):
                run_script(source.origin)
            else:
                _run_test(source.origin, lambda: park(missed))
        except Exception as error:
            park(error)
        finally:
            park(missed)

    # Only the main thread may set a signal handler, and the worker's own must stay.
    same_handlers = mock.patch.object(signal, "signal", lambda number, _: signal.getsignal(number))
    # Each run may write the same files, such as a library that it compiles.
    one_at_a_time = FileLock(log.folder / "rerun.lock")
    with one_at_a_time, same_handlers, intercepting(handle):
        threading.Thread(target=run, daemon=True).start()
        arrival = arrivals.get()
    if isinstance(arrival, BaseException):
        raise arrival
    arrival[1].adopt()  # torch keeps some settings for each thread, and the run had its own
    if (saved := log.path(source.key, "inputs")).exists():
        _restore_inputs(arrival[0], pickle.loads(saved.read_bytes()))
    return arrival


def _restore_inputs(call: LiveCall, saved: list[torch.Tensor]) -> None:
    if list(map(_form, call.tensors)) != list(map(_form, saved)):
        raise SetupError("a second run made inputs of other shapes; seed whatever chooses them")
    for tensor, values in zip(call.tensors, saved, strict=True):
        if tensor.is_nested:
            for part, own in zip(tensor.detach().unbind(), values.unbind(), strict=True):
                part.copy_(own)
        elif tensor.layout != torch.strided:
            with torch.no_grad():  # `data` would be a tensor with indices of its own
                tensor.copy_(values.to_mkldnn() if tensor.is_mkldnn else values.to(tensor.device))
        elif not torch.equal(tensor.detach().cpu(), values):
            tensor.data.copy_(values)


def _form(tensor: torch.Tensor) -> object:
    shape = [part.shape for part in tensor.detach().unbind()] if tensor.is_nested else tensor.shape
    return shape, tensor.dtype


def _run_test(item: PytestItem, give_up: Callable[[], NoReturn]) -> None:
    import pytest

    class OnlyThisTest:
        __name__ = "gradcheck-doctor-rerun"  # the plugin stands down when it sees this one

        @pytest.hookimpl(tryfirst=True)
        def pytest_collection(self, session: pytest.Session) -> None:
            session.config.args = [item.file]

        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> None:
            # Whatever would start workers, or touch the files of the real run.
            quiet = {"numprocesses": 0, "dist": "no", "tx": [], "cacheclear": False}
            vars(config.option).update(quiet, basetemp=tempfile.mkdtemp(), log_file=os.devnull)

        @pytest.hookimpl(tryfirst=True, optionalhook=True)
        def pytest_timeout_set_timer(self) -> bool:
            return True  # as if it were set: the test stays parked, and its timer would end the worker

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtestloop(self, session: pytest.Session) -> None:
            for test in session.items:
                # xdist may have appended "@" and the test's group.
                if test.nodeid in (item.node_id, item.node_id.rpartition("@")[0]):
                    restore_generators(item.generators)
                    test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            give_up()

        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish(self) -> None:
            give_up()

    os.chdir(item.directory)
    no_coverage = ["--no-cov"] if importlib.util.find_spec("pytest_cov") else []
    pytest.main([*item.arguments, *no_coverage, "--capture=no"], plugins=[OnlyThisTest()])
