"""The workers of one op. No worker ever serves two ops, so none sees another's state."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from gradcheck_cli.evidence.base import Assignment, Failure, Reply, Request
from gradcheck_cli.isolation.nursery import Nursery
from gradcheck_cli.isolation.process import WorkerProcess
from gradcheck_cli.isolation.reserve import Reserve

Item = TypeVar("Item")
Result = TypeVar("Result")

_TRIES_WHEN_KILLED = 4


class Asker(Protocol):
    """Whatever runs requests for one op."""

    @property
    def isolated(self) -> bool:
        """False if the op runs in this very process, where nothing that may crash can be tried."""

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        """With `fresh`, the request gets a new process to itself."""

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` for each item, in parallel where cores are free. One `work` keeps to one worker."""


class Crew:
    isolated = True

    def __init__(
        self,
        nursery: Nursery,
        assignment: Assignment,
        timeout: float,
        spare_jobs: threading.Semaphore | None = None,
        reserve: Reserve | None = None,
    ) -> None:
        self.assignment = assignment
        self.timeout = timeout
        self.takes_head_starts = False
        self._nursery, self._reserve = nursery, reserve
        self._spare_jobs = spare_jobs or threading.Semaphore(0)
        self._lock = threading.Lock()
        self._busy: dict[int, WorkerProcess] = {}  # by thread
        self._idle: list[WorkerProcess] = []
        self._timed_out: dict[object, Failure] = {}

    def ask(self, request: Request[Reply], *, fresh: bool = False) -> Reply | Failure:
        # An op stops at its first timeout, but what runs beside it in another dtype or size is not to blame.
        point = getattr(request, "point", None)
        variant = point and (point.dtype, repr(point.params))
        if variant in self._timed_out:
            return self._timed_out[variant]
        for _ in range(_TRIES_WHEN_KILLED):
            reply = self._ask_fresh(request) if fresh else self._ask_resident(request)
            if not isinstance(reply, Failure) or reply.kind != "killed":
                break
        if isinstance(reply, Failure) and reply.kind == "timeout":
            self._timed_out[variant] = reply
        return reply

    def _hire(self) -> WorkerProcess:
        reserve = self._reserve if self.takes_head_starts else None
        forked = reserve.take(self.assignment.device) if reserve else self._nursery.fork()
        return WorkerProcess(self._nursery, forked, self.assignment, self.timeout)

    def _ask_fresh(self, request: Request[Reply]) -> Reply | Failure:
        worker = self._hire()
        try:
            return worker.ask(request)
        finally:
            worker.close()

    def _ask_resident(self, request: Request[Reply]) -> Reply | Failure:
        thread = threading.get_ident()
        with self._lock:
            if thread not in self._busy and self._idle:
                self._busy[thread] = self._idle.pop()
        if thread not in self._busy:
            self._busy[thread] = self._hire()
        reply = self._busy[thread].ask(request)
        if isinstance(reply, Failure) and reply.spoils_worker:
            self._busy.pop(thread).close()
        return reply

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        pending = list(enumerate(items))[::-1]
        results: dict[int, Result] = {}

        def take() -> tuple[int, Item] | None:
            with self._lock:
                return pending.pop() if pending else None

        def assist() -> None:
            try:
                while taken := take():
                    results[taken[0]] = work(taken[1])
            finally:
                with self._lock:
                    if worker := self._busy.pop(threading.get_ident(), None):
                        self._idle.append(worker)
                self._spare_jobs.release()

        assistants: list[Future[None]] = []
        with ThreadPoolExecutor(max(1, len(items))) as threads:
            while taken := take():
                while len(assistants) < len(pending) and self._spare_jobs.acquire(blocking=False):
                    assistants.append(threads.submit(assist))
                results[taken[0]] = work(taken[1])
        for assistant in assistants:
            assistant.result()
        return [results[index] for index in range(len(items))]

    def close(self) -> None:
        for worker in [*self._busy.values(), *self._idle]:
            worker.close()
        self._busy.clear()
        self._idle.clear()
