"""Has the checks examine the recorded calls: in workers where they can, and else in the script's process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.capture.routes import CaptureSession, StagesOnly
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.scan.journal import Journal, ScannedOp, SeenOp
from gradcheck_cli.session import Progress

# A job gets this much of what the training took, so that all their workers need less than twice that.
_GPU_BYTES_FOR_A_JOB = 2**31
_LEAST_JOBS_ON_A_GPU, _MOST_JOBS_ON_A_GPU = 2, 8
_TRIALS_AT_ONCE = 4
_OWN_FAULTS = ("out-of-bounds", "uninitialized")  # which explain why a copy acts otherwise


class _Session(CaptureSession):
    def share_a_gpu(self, training_bytes: int) -> None:
        fitting = min(training_bytes // _GPU_BYTES_FOR_A_JOB, _MOST_JOBS_ON_A_GPU)
        self._jobs = self._jobs or max(fitting, _LEAST_JOBS_ON_A_GPU)


class ScanWorkers:
    def __init__(self, plan_for: Callable[[SeenOp, ScannedOp], OpPlan], jobs: int | None) -> None:
        self._plan_for, self._jobs = plan_for, jobs
        self._stages = StagesOnly()
        self._session: _Session | None = None
        self._cases: dict[
            str, tuple[str, ScannedOp, OpPlan]
        ] = {}  # by key, with the op's; one for all the ranks
        self._gpu_bytes = 0

    def get_ready(self) -> _Session:
        """Starts importing torch for the workers, which a script with no custom op is spared."""
        self._session = self._session or _Session(jobs=self._jobs, progress=self._stages)
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()

    def cases_of(self, op: str) -> list[ScannedOp]:
        return [case for owner, case, _ in self._cases.values() if owner == op]

    def take_rest(self, journal: Journal) -> list[tuple[str, ScannedOp, OpPlan]]:
        """Takes the journal's new cases. A process that died saved its first calls before it made them."""
        self._gpu_bytes = max(self._gpu_bytes, journal.gpu_bytes)
        new = {
            case.key: (key, case, self._plan_for(op, case))
            for key, op in journal.ops.items()
            for case in op.cases
            if case.key not in self._cases and not op.needs_its_step
        }
        self._cases |= new
        return list(new.values())

    def answer(self, journal: Journal) -> dict[str, OpPlan]:
        """Takes a living process's cases, and returns those of the ops that no worker has a true copy of."""
        offered = [(op, case, plan) for op, case, plan in self.take_rest(journal) if case.has_returned]
        trials = {
            op: replace(plan, source=PickledCall(case.trial)) if case.trial else plan
            for op, case, plan in reversed(offered)
            if case.payload
        }
        failed = set()
        if trials:
            session = self.get_ready()
            session.takes_turns(plan.device for plan in trials.values())  # looks at the GPUs, once
            with ThreadPoolExecutor(self._jobs or _TRIALS_AT_ONCE) as threads:
                try:
                    replies = dict(zip(trials, threads.map(session.survey, trials.values()), strict=True))
                except BaseException:
                    session.stop()
                    raise
            failed = {op for op, reply in replies.items() if isinstance(reply, Failure) or reply.backward}
        return {case.key: plan for op, case, plan in offered if op in failed or not case.payload}

    def examine(
        self, in_script: Mapping[str, OpResult], progress: Progress
    ) -> tuple[dict[str, OpResult], bool]:
        """Returns each case's result, and whether the work was interrupted."""
        results = dict(in_script)
        pickled = sorted(
            (entry for entry in self._cases.values() if entry[1].payload), key=lambda entry: -entry[1].size
        )
        if not pickled:
            return results, False
        session, self._stages.progress = self.get_ready(), progress
        if any(plan.device != "cpu" for _, _, plan in pickled):
            session.share_a_gpu(self._gpu_bytes)
        # The key tells the results apart, of which an interrupt may leave any out.
        run = session.run([replace(plan, reproduce=case.key) for _, case, plan in pickled])
        for result in run.ops:
            if result.reproduce not in in_script or result.cause in _OWN_FAULTS:
                results[result.reproduce] = result
        return results, run.interrupted
