"""The workers of one op. Each serves that op alone, so none sees another's state."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, TypeVar, cast

from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Assignment, Failure, Reply, Request
from gradcheck_cli.isolation.process import WorkerProcess

Item = TypeVar("Item")
Result = TypeVar("Result")

_TRIES_WHEN_KILLED = 4


class VacateGpu(Request[None]):
    """Comes before a process that is no worker opens the GPU. No worker gets it."""


class Workers(Protocol):
    """Whatever runs requests for one op."""

    @property
    def isolated(self) -> bool:
        """False if the op runs in this very process, where nothing that may crash can be tried."""

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        """Runs a request, and returns its reply or failure. With `fresh`, it gets a process to itself."""

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns `work` of each item, in parallel where cores are free. One item keeps to one worker."""

    def limit_to(self, workers: int) -> None:
        """Keeps to this many workers at once from now on, since the op needs the memory."""


class Share(NamedTuple):
    """What one op may use beside its own job."""

    spare_jobs: threading.Semaphore = threading.Semaphore(0)  # those that have no op left to start
    most_waiting: int = 0  # workers kept for later, since a new one must load the op and start CUDA
    spare_cores: int = 0  # on each, a worker may make the op's imports before it is needed


NO_SHARE = Share()


class OpWorkers:
    """Each thread that asks has a worker of its own, which is replaced if a request harms it."""

    isolated = True
    has_inherited = False  # a worker that has served another op
    _waits_for_exits = False

    def __init__(
        self,
        fork_server: ForkServer,
        assignment: Assignment,
        timeout: float,
        deadline: float = math.inf,
        share: Share = NO_SHARE,
    ) -> None:
        """A request that is in flight at the `deadline` raises OutOfTime."""
        self._fork_server, self._assignment = fork_server, assignment
        self._timeout, self._deadline = timeout, deadline
        self._spare_jobs, self._most_waiting, self._spare_cores = share
        self._lock = threading.Lock()
        self._busy: dict[int, WorkerProcess] = {}  # by thread
        self._idle: list[WorkerProcess] = []
        self._helper_threads, self._most_helper_threads = 0, sys.maxsize
        self._batching_fails = False
        self._timed_out: dict[object, Failure] = {}

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        """Asks a worker. An op that dies or hangs in a batch, which its user never made, gets plain calls."""
        if isinstance(request, VacateGpu):
            return cast(Reply, None)
        plain = request.without_batching()
        if plain and not self._batching_fails:
            reply = self._ask(request, fresh=fresh, last_try=False)
            if not (isinstance(reply, Failure) and reply.spoils_worker):
                return reply
        reply = self._ask(plain or request, fresh=fresh, last_try=True)
        self._batching_fails |= bool(plain) and not isinstance(reply, Failure)
        return reply

    def _ask(self, request: Request[Reply], *, fresh: bool, last_try: bool) -> Reply | Failure:
        # An op stops at its first timeout, but what runs beside it in another dtype or size is not to blame.
        point = getattr(request, "point", None)
        variant = point and (point.dtype, repr(point.params))
        if variant in self._timed_out:
            return self._timed_out[variant]
        for _ in range(_TRIES_WHEN_KILLED):
            reply = self._ask_fresh(request) if fresh else self._ask_own_worker(request)
            if not isinstance(reply, Failure) or reply.kind != "killed":
                break
        if isinstance(reply, Failure) and reply.kind == "timeout" and last_try:
            self._timed_out[variant] = reply
        return reply

    def limit_to(self, workers: int) -> None:
        self._most_waiting = min(self._most_waiting, workers - 1)
        self._most_helper_threads = min(self._most_helper_threads, workers - 1)

    def _borrow_job(self) -> bool:
        """Takes a spare job for a helper thread, if there is one and the op has room for another worker."""
        with self._lock:
            if self._helper_threads >= self._most_helper_threads or not self._spare_jobs.acquire(False):
                return False
            self._helper_threads += 1
            return True

    def _take_worker(self, *, used: bool) -> WorkerProcess:
        """Returns a worker for this op. With `used`, one that has served before will do."""
        with self._lock:
            if used and self._idle:
                return self._idle.pop()
        return self._new_worker()

    def _new_worker(self) -> WorkerProcess:
        return WorkerProcess(self._fork_server, self._assignment, self._timeout)

    def _ask_fresh(self, request: Request[Reply]) -> Reply | Failure:
        worker, keep = self._take_worker(used=not request.needs_first_call), False
        try:
            reply = worker.ask(request, self._deadline)
            is_fit = not isinstance(reply, Failure) and request.leaves_worker_fit(reply)
            with self._lock:
                if keep := is_fit and len(self._idle) < self._most_waiting:
                    self._idle.append(worker)
            return reply
        finally:
            if not keep:
                worker.close(wait=self._waits_for_exits)

    def _ask_own_worker(self, request: Request[Reply]) -> Reply | Failure:
        thread = threading.get_ident()
        if thread not in self._busy:
            self._busy[thread] = self._take_worker(used=True)
        reply = self._busy[thread].ask(request, self._deadline)
        if isinstance(reply, Failure) and reply.spoils_worker:
            self._busy.pop(thread).close(wait=self._waits_for_exits)
        return reply

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        pending = iter(list(enumerate(items)))  # from which every thread takes
        results: dict[int, Result] = {}

        def help_out() -> None:
            try:
                for index, item in pending:
                    results[index] = work(item)
            finally:
                with self._lock:
                    self._helper_threads -= 1
                    if worker := self._busy.pop(threading.get_ident(), None):
                        self._idle.append(worker)
                self._spare_jobs.release()

        helpers: list[Future[None]] = []
        with ThreadPoolExecutor(max(1, len(items))) as threads:
            for index, item in pending:
                while len(helpers) < len(items) - 1 - index and self._borrow_job():
                    helpers.append(threads.submit(help_out))
                results[index] = work(item)
        for helper in helpers:
            helper.result()
        return [results[index] for index in range(len(items))]

    def hand_on(self) -> None:
        """Offers the workers to the next op. Call it only if nothing found could have harmed them."""

    def close(self) -> None:
        self._dismiss_used()

    def _dismiss_used(self) -> None:
        for worker in [*self._busy.values(), *self._idle]:
            worker.close(wait=self._waits_for_exits)
        self._busy, self._idle = {}, []
