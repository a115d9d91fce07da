"""Runs the checks in the caller's own process, as the last resort, and leaves that as it was found."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch

from gradcheck_cli.capture.live.factory import CapturedFactory
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.torch_settings import TorchSettings, undisturbed
from gradcheck_cli.capture.routes import IsSound, Route
from gradcheck_cli.isolation.messages import Assignment, Failure, Reply, Request, Stage
from gradcheck_cli.isolation.op_workers import Item, Result
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.ops.generators import python_and_numpy_generators
from gradcheck_cli.ops.modules import left_as_it_was
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.session.investigation import OnVerdict, investigate
from gradcheck_cli.workers import worker


class _TimedPulse(Pulse):
    """Ends a probe between two calls of the op, since nothing can safely end a call in this process."""

    def __init__(self, plan: OpPlan) -> None:
        super().__init__()
        self._plan = plan

    def enter(self, stage: Stage) -> None:
        if stage != "probe" and self._plan.seconds_left <= 0:
            raise OutOfTime
        super().enter(stage)


class _ThisProcess:
    """Stands in for an op's workers, and answers each request here."""

    isolated = False

    def __init__(self, plan: OpPlan, factory: CapturedFactory) -> None:
        self._state = WorkerState(Assignment(plan.source, plan.device), _TimedPulse(plan), factory=factory)

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        return worker.answer(self._state, request)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def limit_to(self, workers: int) -> None:
        """Does nothing, since there are no other workers."""


class InProcessRoute(Route):
    """The caller's own process. `note` tells the user why no worker was used."""

    def __init__(
        self,
        call: LiveCall,
        note: str | None,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`around` gives the context for each piece of work, as one that protects the user's files."""
        self._call, self._note, self._around = call, note, around

    def examine(self, plan: OpPlan, on_verdict: OnVerdict) -> OpResult:
        with self._around(), _restoring_process(self._call) as factory:
            plan = replace(plan, notes=(*plan.notes, *filter(None, [self._note])))
            return investigate(plan, _ThisProcess(plan, factory), plan.device, on_verdict=on_verdict)

    def ask(self, plan: OpPlan, request: Request[Reply], is_sound: IsSound = None) -> Reply | Failure:
        with self._around(), _restoring_process(self._call) as factory:
            return _ThisProcess(plan, factory).ask(request)


@contextmanager
def _restoring_process(call: LiveCall) -> Iterator[CapturedFactory]:
    """Yields a factory for the user's own objects, and then undoes what calling them has changed."""
    settings = TorchSettings.now()
    with ExitStack() as stack:
        inputs = set(map(id, call.tensors))
        for module in Reach(call.function, call.constants).modules:
            stack.enter_context(left_as_it_was(module, sparing=inputs))
        factory = CapturedFactory(call, settings)
        stack.enter_context(undisturbed())
        for device in settings.autocast:  # the factory turns it on again for the op alone
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(factory.reach.restore)
        # Pinning an op's randomness reseeds every generator in the process.
        for of_torch in factory.reach.generators:
            stack.callback(of_torch.set_state, of_torch.get_state())
        for generator in python_and_numpy_generators():
            if isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(setattr, generator, "state", generator.state)
        yield factory
