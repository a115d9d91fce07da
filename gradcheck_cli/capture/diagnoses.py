"""Diagnoses the calls that a script or a test has recorded."""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from pathlib import Path

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import Ending, ForkedCall, Origin, PickledCall
from gradcheck_cli.capture.judging import judge, plan_for
from gradcheck_cli.capture.kernel_tests.probing import KernelProbes
from gradcheck_cli.capture.routes import Route, WorkerRoute
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.session import Progress, Session
from gradcheck_cli.session.investigation import OnVerdict


class Diagnoses:
    """Diagnoses records in workers, which start when first needed and may write only under `root`."""

    def __init__(self, root: Path, progress: Progress | None = None) -> None:
        self.root, self._progress = root, progress
        self._started: Session | None = None
        self.kernel_probes = KernelProbes(self._routes_to)
        self._lock, self._process = threading.Lock(), os.getpid()

    def session(self) -> Session:
        """Returns the session. The first call starts the import of torch for its workers."""
        with self._lock:
            if self._started is None:
                self._started = Session(jobs=1, progress=self._progress, fork_server=ForkServer(self.root))
            return self._started

    def of(
        self,
        origin: Origin,
        record: Record,
        here: Route | None = None,
        on_verdict: OnVerdict = lambda result: None,
    ) -> OpResult:
        """Returns the call's diagnosis. `here` is for a caller in whose process the call is still at hand."""
        if record.result:
            return record.result
        call, ending = record.call, record.ending
        plan = origin.adapt(plan_for(call, call.key.name), failed=not ending or ending.failed)
        if plan.budget and (call.payload or record.snapshot):
            self.session().wait_until_ready()
        pickled = WorkerRoute(self.session(), PickledCall(call.payload)) if call.payload else None
        if record.snapshot:
            note = f"The function {call.why_no_copy}, so it was checked in forks of your own process."
            here = WorkerRoute(self.session(), ForkedCall(record.snapshot), (note,))
        return origin.label(judge(plan, call, ending, here, pickled, on_verdict=on_verdict), call)

    def _routes_to(self, record: Record) -> list[Route]:
        """Returns the routes to a kernel. A fork comes first: no check of the user's can vouch for a copy."""
        sources = (
            record.snapshot and ForkedCall(record.snapshot),
            record.call.payload and PickledCall(record.call.payload),
        )
        return [WorkerRoute(self.session(), source) for source in sources if source]

    def of_fatal_calls(self, log: CallLog) -> list[OpResult]:
        """Diagnoses the calls that a process was making when it died."""
        ending = Ending("crash", "pytest's process died")
        fatal = [replace(record, ending=ending) for record in log.records() if record.ending is None]
        return [self.of(log.origin, record) for record in fatal]

    def close(self) -> None:
        if self._started and self._process == os.getpid():
            self._started.close()
            self._started = None
