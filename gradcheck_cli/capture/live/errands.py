"""Runs one small job on a call for `diagnose`: on a pickled copy, in a fork, or in this process."""

from __future__ import annotations

import functools
import math
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from gradcheck_cli.capture.calls import ForkedCall, Key, PickledCall
from gradcheck_cli.capture.judging import plan_for
from gradcheck_cli.capture.live import snapshot
from gradcheck_cli.capture.live.describing import describe, own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.in_process import restoring_process
from gradcheck_cli.capture.live.parameters import Job
from gradcheck_cli.capture.live.pickling import save
from gradcheck_cli.capture.routes import WorkerRoute
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.session import Session


@dataclass(frozen=True)
class Answer:
    # "refused" is an exception, or a way that is not open. It says that no harm was done.
    ending: Literal["done", "refused", "died", "hung"]
    value: Any = None


@dataclass(frozen=True)
class Errands:
    """Each way gives the job stand-ins for `tensors`, and seeds the generators alike."""

    folder: Path
    session: Callable[[], Session]  # called only once a worker is needed
    timeout: float
    deadline: float = math.inf  # of the budget; a job that it cuts counts as hung

    def safely(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Any:
        """Returns the job's result or None. It runs in this process only if the probes would too."""
        answer = self.on_copy(call, job, tensors)
        if answer.ending == "refused":
            return self.here(call, job, tensors).value
        return (self.in_fork(call, job, tensors) if answer.ending == "died" else answer).value

    def on_copy(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        errand, payload = self._errand(call, job, tensors), self.folder / "errand"
        return Answer("refused") if save(errand, payload) else self._in_worker(errand, PickledCall(payload))

    def in_fork(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        """Runs the job on the user's own objects and native state, at no risk to this process."""
        errand, address = self._errand(call, job, tensors), self.folder / f"{uuid.uuid4().hex}.snapshot"
        try:
            if not snapshot.take(errand, address, self.session().scratch, for_errand=True):
                return Answer("refused")
            return self._in_worker(errand, ForkedCall(address))
        finally:
            snapshot.release(address)

    def here(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> Answer:
        errand = self._errand(call, job, tensors)
        with restoring_process(errand) as factory, suppress(Exception):
            flat = factory(own_dtype(errand), "", {}, 0)
            flat.call(*flat.tensors)
        return self._answer()

    def _in_worker(self, errand: LiveCall, source: PickledCall | ForkedCall) -> Answer:
        plan = plan_for(describe(errand, Key("errand"), None, ()), "errand")
        try:
            failure = WorkerRoute(self.session(), source).trouble(
                replace(plan, timeout=self.timeout, deadline=self.deadline)
            )
        except OutOfTime:
            return Answer("hung")
        if failure is None or not failure.spoils_worker:
            return self._answer()
        return Answer("hung" if failure.kind == "timeout" else "died")

    def _errand(self, call: LiveCall, job: Job, tensors: list[Tensor]) -> LiveCall:
        """Returns a call that does the job in the op's place, and so travels as any call does."""
        answer = self.folder / "answer"
        answer.unlink(missing_ok=True)
        return replace(call, function=functools.partial(_do, str(answer), job, list(tensors), call.function))

    def _answer(self) -> Answer:
        path = self.folder / "answer"
        return Answer("done", pickle.loads(path.read_bytes())) if path.exists() else Answer("refused")


def _do(
    answer: str, job: Job, tensors: list[Tensor], function: Callable[..., Any], *arguments: Any
) -> Tensor:
    """Returns the sum of the op's outputs, by which a worker tells a first call that is unlike the next."""
    results = []

    def call() -> Any:
        results.append(function(*arguments))
        return results[-1]

    Path(answer).write_bytes(pickle.dumps(job(call, tensors)))
    sums = [float(output.detach().abs().double().nansum()) for output in tensors_of(results[:1])]
    return torch.tensor(sum(sums), dtype=torch.float32)
