"""The routes by which the checks reach a captured call: workers, or the caller's own process."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from gradcheck_cli.capture.calls import Ending, ForkedCall, OwnCheckFirst, PickledCall
from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import FixSettings, OpResult
from gradcheck_cli.session import Progress, Session
from gradcheck_cli.session.investigation import OnVerdict


class Interrupted(KeyboardInterrupt):
    """An interrupt, with the result that the call had earned by then, if any."""

    def __init__(self, result: OpResult | None) -> None:
        super().__init__()
        self.result = result


class Route(Protocol):
    def examine(self, plan: OpPlan, on_verdict: OnVerdict) -> OpResult:
        """Runs the plan's checks on the call."""

    def own_check(self, plan: OpPlan, settings: FixSettings | None = None) -> Ending:
        """Makes the user's check with all its options. Raises OutOfTime if the budget does not allow it."""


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


def survey(session: Session, plan: OpPlan, *, warm: bool = False) -> Survey | Failure:
    """Calls the op once in each direction. With `warm`, a worker that is kept from another op may."""
    request = TakeSurvey(Point(1, plan.dtypes[0], plan.seed))
    return session.ask(plan, request, (lambda reply: not reply.backward) if warm else None)


@dataclass(frozen=True)
class WorkerRoute:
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

    def trouble(self, plan: OpPlan) -> Failure | None:
        """Returns what stops the op from running once in each direction, if anything does."""
        reply = survey(self.session, replace(plan, source=self.source), warm=True)
        return reply if isinstance(reply, Failure) else reply.backward

    def own_check(self, plan: OpPlan, settings: FixSettings | None = None) -> Ending:
        reply = survey(self.session, replace(plan, source=OwnCheckFirst(self.source, settings)))
        if not isinstance(reply, Failure) or reply.stage != "load":
            return Ending("pass")
        if reply.kind == "exception":
            return Ending.raised(reply.name, reply.message)
        return Ending("timeout" if reply.kind == "timeout" else "crash", reply.message)
