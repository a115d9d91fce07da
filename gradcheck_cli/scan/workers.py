"""Has the checks examine the recorded calls: in workers where they can, and else in the script's process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.capture.routes import StagesOnly, WorkerRoute
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult, Run
from gradcheck_cli.scan.journal import Journal, ScannedOp, SeenOp
from gradcheck_cli.session import Progress, Session

# A job gets this much of what the training took, so that all their workers need less than twice that.
_GPU_BYTES_FOR_A_JOB = 2**31
_LEAST_JOBS_ON_A_GPU, _MOST_JOBS_ON_A_GPU = 2, 8
_TRIALS_AT_ONCE = 2
_OWN_FAULTS = ("out-of-bounds", "uninitialized")  # which explain why a copy acts otherwise


class _Session(Session):
    def share_a_gpu(self, training_bytes: int) -> None:
        fitting = min(training_bytes // _GPU_BYTES_FOR_A_JOB, _MOST_JOBS_ON_A_GPU)
        self._jobs = self._jobs or max(fitting, _LEAST_JOBS_ON_A_GPU)


class _Planned(NamedTuple):
    op: str
    case: ScannedOp
    plan: OpPlan


class ScanWorkers:
    def __init__(self, plan_for: Callable[[SeenOp, ScannedOp], OpPlan], jobs: int | None) -> None:
        self._plan_for, self._jobs = plan_for, jobs
        self._stages = StagesOnly()
        self._session: _Session | None = None
        self._cases: dict[str, _Planned] = {}  # by key, so one for all the ranks
        self._started: set[str] = set()  # keys of the cases that workers have got
        self._answered: set[str] = set()
        self._runner, self._runs = ThreadPoolExecutor(1), list[Future[Run]]()
        self._trier = ThreadPoolExecutor(jobs or _TRIALS_AT_ONCE)
        self._copy_fails: dict[str, Future[bool]] = {}  # by op
        self._gpu_bytes = 0

    def get_ready(self) -> _Session:
        """Starts importing torch for the workers, which a script with no custom op is spared."""
        self._session = self._session or _Session(jobs=self._jobs, progress=self._stages)
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.stop()
            for threads in (self._runner, self._trier):
                threads.shutdown(cancel_futures=True)
            self._session.close()

    def cases_of(self, op: str) -> list[ScannedOp]:
        return [each.case for each in self._cases.values() if each.op == op]

    def take(self, journal: Journal, *, only_returned: bool = False) -> list[_Planned]:
        """Returns the journal's cases. A process that died saved its first calls before it made them."""
        self._gpu_bytes = max(self._gpu_bytes, journal.gpu_bytes)
        return [
            self._cases.setdefault(case.key, _Planned(key, case, self._plan_for(op, case)))
            for key, op in journal.ops.items()
            for case in op.cases
            if not op.needs_its_step and (case.has_returned or not only_returned)
        ]

    def begin(self, journal: Journal) -> None:
        """Starts on the cases that are ready, while their process still replays its steps."""
        ready = self.take(journal, only_returned=True)
        if ready and not self.get_ready().takes_turns(each.plan.device for each in ready):
            self._start_trials(ready)
            self._start_checks(ready)

    def answer(self, journal: Journal) -> dict[str, OpPlan]:
        """Takes a living process's cases, and returns those of the ops that no worker has a true copy of."""
        offered = [e for e in self.take(journal, only_returned=True) if e.case.key not in self._answered]
        self._answered.update(each.case.key for each in offered)
        self._start_trials(offered)
        return {
            case.key: plan for op, case, plan in offered if not case.payload or self._copy_fails[op].result()
        }

    def _start_trials(self, cases: list[_Planned]) -> None:
        def fails(plan: OpPlan, payload: Path) -> bool:
            return WorkerRoute(self.get_ready(), PickledCall(payload)).trouble(plan, warm=False) is not None

        for op, case, plan in cases:
            if case.payload and op not in self._copy_fails:
                self.get_ready().takes_turns([plan.device])  # looks at the GPUs, before the threads would
                self._copy_fails[op] = self._trier.submit(fails, plan, case.trial or case.payload)

    def _start_checks(self, cases: Iterable[_Planned]) -> None:
        new = [each for each in cases if each.case.payload and each.case.key not in self._started]
        if not new:
            return
        self._started.update(each.case.key for each in new)
        if any(each.plan.device != "cpu" for each in new):
            self.get_ready().share_a_gpu(self._gpu_bytes)
        # The key tells the results apart, of which an interrupt may leave any out.
        new.sort(key=lambda each: -each.case.size)
        plans = [replace(each.plan, reproduce=each.case.key) for each in new]
        self._runs.append(self._runner.submit(self.get_ready().run, plans))

    def examine(
        self, in_script: Mapping[str, OpResult], progress: Progress
    ) -> tuple[dict[str, OpResult], bool]:
        """Returns each case's result, and whether the work was interrupted."""
        self._stages.progress = progress
        self._start_checks(self._cases.values())
        try:
            wait(self._runs)
        except KeyboardInterrupt:
            self.get_ready().stop()
        results, runs = dict(in_script), [each.result() for each in self._runs]
        for result in (result for run in runs for result in run.ops):
            if result.reproduce not in in_script or result.cause in _OWN_FAULTS:
                results[result.reproduce] = result
        return results, any(run.interrupted for run in runs)
