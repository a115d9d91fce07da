"""The last resort: probes run in the caller's own process, which is left as it was found."""

from __future__ import annotations

import functools
import gc
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from gradcheck_cli import worker
from gradcheck_cli.capture.calls import Ending
from gradcheck_cli.capture.live.ambient import Ambient, restore_generators, save_generators
from gradcheck_cli.capture.live.factory import CapturedFactory
from gradcheck_cli.capture.live.hook import LiveCall, unwatched
from gradcheck_cli.checks.survey.data import TakeSurvey
from gradcheck_cli.isolation.crew import Item, Result
from gradcheck_cli.messages import Assignment, Failure, Point, Reply, Request
from gradcheck_cli.model import FixSettings, OpResult
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plan import OpPlan
from gradcheck_cli.session.investigation import investigate


class _ThisProcess:
    isolated = False

    def __init__(self, plan: OpPlan, factory: CapturedFactory) -> None:
        self._state = WorkerState(Assignment(plan.source, plan.device), factory=factory)

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        return worker.answer(self._state, request)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def hire_ahead(self, count: int) -> None:
        """Does nothing, since there are no other workers."""

    def keep_no_spares(self) -> None:
        """Does nothing, since there are no other workers."""


class InProcessRoute:
    def __init__(self, call: LiveCall, note: str) -> None:
        self._call, self._note = call, note

    def examine(self, plan: OpPlan) -> OpResult:
        with self._borrowed() as factory:
            plan = replace(plan, notes=(*plan.notes, self._note))
            return investigate(plan, _ThisProcess(plan, factory), plan.device)

    def trouble(self, plan: OpPlan) -> Failure | None:
        with self._borrowed() as factory:
            reply = _ThisProcess(plan, factory).ask(TakeSurvey(Point(1, plan.dtypes[0], plan.seed)))
        return reply if isinstance(reply, Failure) else reply.backward

    def own_check(self, plan: OpPlan, settings: FixSettings | None = None) -> Ending:
        with self._borrowed() as factory:
            try:
                factory.run_own_check(settings)
            except Exception as error:
                return Ending.raised(type(error).__name__, str(error))
        return Ending("pass")

    @contextmanager
    def _borrowed(self) -> Iterator[CapturedFactory]:
        ambient = Ambient.now()
        factory = CapturedFactory(self._call, ambient)
        with ExitStack() as stack:
            stack.enter_context(unwatched())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(torch.enable_grad())
            for device in ambient.autocast:  # the factory turns it on again for the op alone
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(factory.reach.restore)
            stack.callback(restore_generators, save_generators())
            for restore in _private_generators(factory.reach.generators):
                stack.callback(restore)
            yield factory


def _private_generators(of_torch: list[torch.Generator]) -> Iterator[Callable[[], object]]:
    """What puts each back. Pinning an op's randomness reseeds every generator in the process."""
    for generator in of_torch:
        yield functools.partial(generator.set_state, generator.get_state())
    for found in gc.get_objects():
        if type(found) is random.Random:
            yield functools.partial(found.setstate, found.getstate())
        elif issubclass(type(found), np.random.BitGenerator):
            yield functools.partial(setattr, found, "state", found.state)
