"""Does one small job with a call: on a pickled copy, in a forked child, or in this process."""

from __future__ import annotations

import faulthandler
import functools
import math
import os
import pickle
import resource
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from gradcheck_cli.capture.calls import Key, PickledCall
from gradcheck_cli.capture.judging import plan_for
from gradcheck_cli.capture.live.describing import describe, own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.in_process import restoring_process
from gradcheck_cli.capture.live.parameters import Job
from gradcheck_cli.capture.routes import CaptureSession, WorkerRoute
from gradcheck_cli.isolation.process import OutOfTime

_OUTPUT_DESCRIPTORS = (1, 2)
_LONGEST_ALARM = 2**31 - 1  # seconds; a timeout may be infinite


@dataclass(frozen=True)
class Answer:
    # "refused" is an exception, or a way that is not open. It says that no harm was done.
    ending: Literal["done", "refused", "died", "hung"]
    value: Any = None


@dataclass(frozen=True)
class Errands:
    """Each way gives the job stand-ins for `tensors`, and seeds the generators alike."""

    folder: Path
    session: Callable[[], CaptureSession]  # called only once a worker is needed
    timeout: float
    deadline: float = math.inf  # of the budget; a job that it cuts counts as hung

    def safely(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Any:
        """Returns the job's result or None, from this process only if the probes would run here too."""
        answer = self.on_copy(call, job, tensors)
        if answer.ending == "refused":
            return self.here(call, job, tensors).value
        return (self.in_child(call, job, tensors) if answer.ending == "died" else answer).value

    def on_copy(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        described = describe(self._errand(call, job, tensors), Key("errand"), self.folder / "errand", ())
        if described.payload is None:
            return Answer("refused")
        plan = replace(plan_for(described, "errand"), timeout=self.timeout, deadline=self.deadline)
        try:
            failure = WorkerRoute(self.session(), PickledCall(described.payload)).trouble(plan)
        except OutOfTime:
            return Answer("hung")
        if failure is None or not failure.spoils_worker:
            return self._answer()
        return Answer("hung" if failure.kind == "timeout" else "died")

    def here(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        self._run(call, job, tensors)
        return self._answer()

    def _run(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> None:
        errand = self._errand(call, job, tensors)
        with restoring_process(errand) as factory, suppress(Exception):
            flat = factory(own_dtype(errand), "", {}, 0)
            flat.call(*flat.tensors)

    def in_child(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        """Works on the user's own objects and native state, at no risk to this process."""
        if torch.cuda.is_initialized():  # CUDA does not survive a fork
            return Answer("refused")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that other threads may hold locks, which the alarm covers
                child = os.fork()
        except OSError:
            return Answer("refused")
        if not child:
            self._live_as_child(call, job, tensors)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except ChildProcessError:  # the user's code reaps children itself
            code = int(not (self.folder / "answer").exists())
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        if code:
            return Answer("hung" if code == -signal.SIGALRM else "died")
        return self._answer()

    def _live_as_child(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> NoReturn:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            seconds = min(self.timeout, self.deadline - time.monotonic(), _LONGEST_ALARM)
            signal.alarm(max(1, math.ceil(seconds)))
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for descriptor in _OUTPUT_DESCRIPTORS:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            torch.set_num_threads(1)  # the parent's pool of threads is gone
            self._run(call, job, tensors)
        finally:
            os._exit(0)

    def _errand(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> LiveCall:
        """Returns a call that does the job in the op's place, and so travels as any call does."""
        answer = self.folder / "answer"
        answer.unlink(missing_ok=True)
        return replace(call, function=functools.partial(_do, answer, job, list(tensors), call.function))

    def _answer(self) -> Answer:
        path = self.folder / "answer"
        if not path.exists():
            return Answer("refused")
        value = pickle.loads(path.read_bytes())
        path.unlink()
        return Answer("done", value)


def _do(
    answer: Path, job: Job, tensors: list[Tensor], function: Callable[..., Any], *arguments: Any
) -> Tensor:
    answer.write_bytes(pickle.dumps(job(lambda: function(*arguments), tensors)))
    return torch.zeros(())
