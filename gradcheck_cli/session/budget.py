"""Ends an op's work when its budget runs out or the run is interrupted. Neither is the op's fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradcheck_cli.isolation.fork_server import Stopped
from gradcheck_cli.isolation.messages import Failure, Reply, Request
from gradcheck_cli.isolation.op_workers import Item, Result, Workers
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.plan import OpPlan

CUTS = (OutOfTime, Stopped)


class Budgeted:
    """Workers that take no request after the deadline or an interrupt, and raise one of `CUTS` instead.

    A cut is an exception and not a Failure, so that no check can mistake it for something that the op did.
    The workers inside end a request that is in flight.
    """

    def __init__(self, workers: Workers, plan: OpPlan) -> None:
        self._workers, self._plan = workers, plan
        self.isolated = workers.isolated
        self.interrupted = False

    @property
    def is_over(self) -> bool:
        return self.interrupted or self._plan.seconds_left <= 0

    @property
    def why_cut(self) -> str:
        if self.interrupted:
            return "the run was interrupted"
        return f"the budget of {self._plan.budget or 0:g} s ran out"

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        try:
            if self.is_over:
                raise OutOfTime
            return self._workers.ask(request, fresh=fresh)
        except CUTS as cut:
            self.interrupted |= isinstance(cut, Stopped)
            if request.only_illustrates:
                return Failure("killed", "probe", "cut short")
            raise

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self._workers.map(work, items)

    def limit_to(self, workers: int) -> None:
        self._workers.limit_to(workers)
