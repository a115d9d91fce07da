"""The workers of an op on a GPU, where starting one takes far longer than the checks do.

A kernel library starts CUDA as it imports, so no fork can share that import, nor what Triton has compiled and
tuned. The invariant: a worker stands in for a fresh one only while no op has left anything behind in it.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gradcheck_cli.isolation.fork_server import Stopped
from gradcheck_cli.isolation.messages import (
    Assignment,
    DescribeMachine,
    Failure,
    Point,
    Reassign,
    Reply,
    Request,
)
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.isolation.process import OutOfTime, WorkerProcess

_MOST_KEPT = 2  # each holds a CUDA context
# Workers that are started together: one for the memory probe and two for the search for state.
_STARTED_TOGETHER = 3
_IMPORTING_TOGETHER = 7  # the same, and enough for the other probes or to trace a crash


@dataclass(frozen=True)
class Residue:
    is_slow_to_start: bool
    left_behind: str | None = None  # what the op's first calls have changed in the process, or may have


@dataclass(frozen=True)
class FindResidue(Request[Residue]):
    """Must come before any other call of the op at this point."""

    point: Point


class ListLateImports(Request[tuple[str, ...]]):
    """Asks for the modules that the op has imported as it ran, unless all of them are torch's."""


class Unconfirmed(BaseException):
    """Ends a screening in an inherited worker, since a new worker must confirm what it has shown."""


class WarmPool:
    """Keeps workers from one op to the next."""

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
        if worker.ask(Reassign(None)) is not True:  # it can serve no other op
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


class GpuWorkers(OpWorkers):
    """Keeps to one worker for an op that is slow to start and keeps no state. Others get several at once."""

    def __init__(self, pool: WarmPool, *args: Any, inherits: bool = True) -> None:
        """If it `inherits`, it starts with a worker from the pool that has made the op's imports."""
        super().__init__(*args)
        self._pool = pool
        if inherits and (worker := pool.take(self._assignment, self._timeout)):
            self._idle.append(worker)
            self.has_inherited = True
        self._unused: list[WorkerProcess] = []
        self._late_imports: tuple[str, ...] = ()
        self._tried: set[object] = set()
        self._is_slow_to_start = False
        self._one_suffices: bool | None = None  # one worker, that is; None until the first calls have told

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        if (point := getattr(request, "point", None)) and self._one_suffices is not False:
            self._look_for_residue(point)
        if not self._one_suffices:
            return super().ask(request, fresh=fresh)
        reply = super().ask(request)
        if isinstance(reply, Failure):
            if reply.spoils_worker and self.has_inherited:
                raise Unconfirmed
            is_spoilt = fresh or reply.spoils_worker
        else:
            is_spoilt = fresh and not (request.harms_only_native_code or request.leaves_worker_fit(reply))
        if is_spoilt:
            self._one_suffices = False  # whatever follows from that is looked into in fresh workers
            self._dismiss_used()
        return reply

    def _look_for_residue(self, point: Point) -> None:
        """Finds out, once for each dtype and choice of parameters, whether one worker suffices."""
        if (variant := (point.dtype, repr(point.params))) in self._tried:
            return
        self._tried.add(variant)
        residue = super().ask(FindResidue(point))
        if isinstance(residue, Failure) and self.has_inherited:
            raise Unconfirmed
        # Only the first calls of an op that is slow to start are made here, and can fail.
        self._is_slow_to_start = isinstance(residue, Failure) or residue.is_slow_to_start
        self._one_suffices = residue == Residue(is_slow_to_start=True)

    def _ask_fresh(self, request: Request[Reply]) -> Reply | Failure:
        if not self._unused and (request.needs_first_call or not self._idle):
            self._start_several()
        return super()._ask_fresh(request)

    def _start_several(self) -> None:
        """Starts workers side by side, since more requests will want one. Those that fit open the GPU."""
        if not self._late_imports and threading.get_ident() in self._busy:
            names = self._ask_own_worker(ListLateImports())
            self._late_imports = () if isinstance(names, Failure) else names
            self._is_slow_to_start |= bool(self._late_imports)
        on_gpu = 1 + self._most_waiting - len(self._idle)
        wanted = _IMPORTING_TOGETHER if self._is_slow_to_start else _STARTED_TOGETHER
        count = min(wanted, max(on_gpu, 1 + self._spare_cores))
        for index in range(count):
            if len(self._unused) >= count:  # another thread is starting them too
                break
            imports, opens_gpu = self._late_imports, index < on_gpu
            worker = WorkerProcess(self._fork_server, self._assignment, self._timeout, imports, opens_gpu)
            with self._lock:
                self._unused.append(worker)

    def _new_worker(self) -> WorkerProcess:
        with self._lock:
            if self._unused:
                return self._unused.pop(0)
        return super()._new_worker()

    def _borrow_job(self) -> bool:
        """Lends no job that would take longer to start its worker than it saves."""
        has_worker = not self._is_slow_to_start or self._idle or self._unused
        return not self._one_suffices and bool(has_worker) and super()._borrow_job()

    def hand_on(self) -> None:
        if self._one_suffices and (worker := self._busy.pop(threading.get_ident(), None)):
            self._pool.keep(worker)

    def close(self) -> None:
        with suppress(Stopped, OutOfTime):
            for worker in self._unused:  # one that is ended in mid-import may leave a build's lock behind
                worker.ask(DescribeMachine(with_gpus=False), self._deadline)
        self._idle += self._unused
        self._unused = []
        super().close()
