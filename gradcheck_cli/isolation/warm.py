"""Workers that serve one op after another, where starting one takes far longer than the checks do.

A kernel library starts CUDA as it imports, so no fork can share that import, nor what Triton has compiled and
tuned. The invariant: a worker stands in for a fresh one only while no op has left anything behind in it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gradcheck_cli.isolation.crew import Crew
from gradcheck_cli.isolation.messages import Assignment, Failure, Point, Reassign, Reply, Request
from gradcheck_cli.isolation.process import WorkerProcess

_MOST_KEPT = 2  # each holds a CUDA context
_FOR_A_CRASH = 6  # workers; each step of the search for its cause may end one


@dataclass(frozen=True)
class Residue:
    is_slow_to_start: bool
    left_behind: str | None = None  # what the op's first calls have changed in the process, or may have


@dataclass(frozen=True)
class FindResidue(Request[Residue]):
    """Must come before any other call of the op at this point."""

    point: Point


class ListLateImports(Request[list[str]]):
    """Asks for the modules that the op has imported as it ran."""


class Unconfirmed(BaseException):
    """Ends a screening in an inherited worker, since a new worker must confirm what it has shown."""


class WarmPool:
    def __init__(self) -> None:
        self._workers: list[WorkerProcess] = []
        self._lock = threading.Lock()

    def take(self, assignment: Assignment, timeout: float) -> WorkerProcess | None:
        """Returns a worker that has made this op's imports, and now serves it."""
        with self._lock:
            for worker in self._workers[::-1]:
                reply = worker.ask(Reassign(assignment))
                if reply is not False:
                    self._workers.remove(worker)
                if reply is True:
                    worker.timeout = timeout
                    return worker
                if isinstance(reply, Failure):
                    worker.close()
        return None

    def keep(self, worker: WorkerProcess) -> None:
        if isinstance(worker.ask(Reassign(None)), Failure):
            worker.close()
            return
        with self._lock:
            self._workers.append(worker)
            for oldest in self._workers[:-_MOST_KEPT]:
                self._workers.remove(oldest)
                oldest.close()

    def close(self) -> None:
        with self._lock:
            while self._workers:
                self._workers.pop().close()


class WarmCrew(Crew):
    """Keeps to one worker for an op that is slow to start and keeps no state. Otherwise it is a `Crew`."""

    def __init__(self, pool: WarmPool, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._pool, self._may_inherit = pool, True
        self._tried: set[object] = set()
        self._is_alone: bool | None = None  # None until the first call has told
        self.has_inherited = False  # a worker that has served another op

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        if (point := getattr(request, "point", None)) and self._is_alone is not False:
            self._look_for_residue(point)
        if not self._is_alone:
            return super().ask(request, fresh=fresh)
        reply = super().ask(request)
        if isinstance(reply, Failure):
            is_spoilt = fresh or reply.spoils_worker
        else:
            is_spoilt = fresh and not (request.harms_only_native_code or request.leaves_worker_fit(reply))
        if is_spoilt:
            self._is_alone = False  # whatever follows from that is looked into as ever
            self._retire()
        if isinstance(reply, Failure) and reply.spoils_worker and reply.kind != "timeout":
            super().hire_ahead(_FOR_A_CRASH)
            if self.has_inherited:
                raise Unconfirmed
        return reply

    def _look_for_residue(self, point: Point) -> None:
        if (variant := (point.dtype, repr(point.params))) in self._tried:
            return
        if self._may_inherit and (worker := self._pool.take(self._assignment, self._timeout)):
            self._idle.append(worker)
            self.has_inherited = True
        self._may_inherit = False
        self._tried.add(variant)
        residue = super().ask(FindResidue(point))
        self._is_alone = isinstance(residue, Residue) and residue.is_slow_to_start and not residue.left_behind

    def _retire(self) -> None:
        if worker := self._busy.pop(threading.get_ident(), None):
            worker.close()

    def hire_ahead(self, count: int) -> None:
        if self._is_alone:
            return
        if not self._late_imports and threading.get_ident() in self._busy:
            names = super().ask(ListLateImports())
            self._late_imports = () if isinstance(names, Failure) else names
        super().hire_ahead(count)

    def _borrow_job(self) -> bool:
        return not self._is_alone and super()._borrow_job()

    def confirming(self, work: Callable[[], Reply]) -> Reply:
        """Returns what the work does, from new workers if it raises Unconfirmed."""
        with suppress(Unconfirmed):
            return work()
        self.start_over()
        return work()

    def start_over(self) -> None:
        """Ends each worker that has served, and forgets what they showed."""
        self._dismiss_used()
        self._tried.clear()
        self._timed_out.clear()
        self._is_alone, self.has_inherited, self._batching_fails = None, False, False

    def hand_on(self) -> None:
        """Leaves the worker for the next op. Call it only if nothing was found that could have harmed it."""
        if self._is_alone and (worker := self._busy.pop(threading.get_ident(), None)):
            self._pool.keep(worker)
