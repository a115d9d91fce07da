"""The routes by which the checks reach a captured call: workers, or the caller's own process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gradcheck_cli.capture.calls import Ending, ForkedCall, PickledCall
from gradcheck_cli.capture.live.requests import MakeOwnCheck
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.messages import Failure, Point, Reply, Request
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import FixSettings, OpResult
from gradcheck_cli.session import Progress, Session
from gradcheck_cli.session.investigation import OnVerdict

IsSound = Callable[[Any], bool] | None  # with one, a kept worker's reply will do if it passes this test


class Interrupted(KeyboardInterrupt):
    """An interrupt, with the result that the call had earned by then, if any."""

    def __init__(self, result: OpResult | None) -> None:
        super().__init__()
        self.result = result


class Route(ABC):
    """A way to run code on a captured call."""

    @abstractmethod
    def examine(self, plan: OpPlan, on_verdict: OnVerdict) -> OpResult:
        """Runs the plan's checks on the call."""

    @abstractmethod
    def ask(self, plan: OpPlan, request: Request[Reply], is_sound: IsSound = None) -> Reply | Failure:
        """Makes one request. Raises OutOfTime if the budget does not allow it."""

    def own_check(self, plan: OpPlan, settings: FixSettings | None = None) -> Ending:
        """Makes the user's check with all its options."""
        if (failure := self.ask(plan, MakeOwnCheck(settings))) is None:
            return Ending("pass")
        if failure.kind == "exception":
            return Ending.raised(failure.name, failure.message)
        return Ending("timeout" if failure.kind == "timeout" else "crash", failure.message)

    def trouble(self, plan: OpPlan, *, warm: bool = True) -> Failure | None:
        """Returns what stops the op from running once each way. With `warm`, a kept worker may try."""
        request = TakeSurvey(Point(1, plan.dtypes[0], plan.seed))
        reply = self.ask(plan, request, (lambda survey: not survey.backward) if warm else None)
        return reply if isinstance(reply, Failure) else reply.backward


class StagesOnly:
    """Passes on a session's stages but not its results, which the caller has yet to judge or merge."""

    progress: Progress | None = None

    def stage(self, op: str, activity: str) -> None:
        if self.progress:
            self.progress.stage(op, activity)

    def judged(self, result: OpResult) -> None:
        pass

    def finished(self, result: OpResult) -> None:
        pass


@dataclass(frozen=True)
class WorkerRoute(Route):
    """Workers that unpickle the call, or are forked from a snapshot of it."""

    session: Session
    source: PickledCall | ForkedCall
    notes: tuple[str, ...] = ()

    def examine(self, plan: OpPlan, on_verdict: OnVerdict) -> OpResult:
        plan = replace(plan, source=self.source, notes=(*plan.notes, *self.notes))
        run = self.session.run([plan], on_verdict)
        if run.interrupted:
            raise Interrupted(run.ops[0] if run.ops else None)
        return run.ops[0]

    def ask(self, plan: OpPlan, request: Request[Reply], is_sound: IsSound = None) -> Reply | Failure:
        return self.session.ask(replace(plan, source=self.source), request, is_sound)
