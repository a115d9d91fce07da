"""Runs many ops side by side, each with workers of its own."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Protocol

from gradcheck_cli.environment import installed_environment
from gradcheck_cli.isolation.crew import Crew
from gradcheck_cli.isolation.nursery import Nursery, NurseryError, Stopped
from gradcheck_cli.messages import Assignment, DescribeMachine, Failure, Machine
from gradcheck_cli.model import OpResult, Run
from gradcheck_cli.plan import Engine, OpPlan, OpSource
from gradcheck_cli.session.investigation import OnVerdict, investigate

# Checks are bound by launches, so several processes share a GPU well; each one's context takes memory.
_GPU_BYTES_PER_JOB = 3 * 2**30
_MOST_JOBS_PER_GPU = 8
_MOST_JOBS = 16
_SECONDS_TO_LIST_DEVICES = 120  # it may have to start CUDA


class Progress(Protocol):
    """Is told how a run goes, from several threads."""

    def stage(self, op: str, activity: str) -> None: ...

    def judged(self, result: OpResult) -> None:
        """Gets a verdict that is known while its fix has yet to run."""

    def finished(self, result: OpResult) -> None: ...


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _jobs_per_gpu(machine: Machine) -> int:
    return max(1, min(_MOST_JOBS_PER_GPU, machine.gpu_bytes // _GPU_BYTES_PER_JOB))


def _device_for(plan: OpPlan, position: int, machine: Machine) -> str | None:
    """Returns the device to run the op on, or None if it needs one that is not here."""
    if plan.device == "auto":
        gpus = len(machine.gpus)
        return "cpu" if not gpus else "cuda" if gpus == 1 else f"cuda:{position % gpus}"
    kind, _, index = plan.device.partition(":")
    return None if kind == "cuda" and int(index or 0) >= len(machine.gpus) else plan.device


class Session:
    """Runs plans, and keeps torch imported between runs."""

    def __init__(
        self,
        *,
        jobs: int | None = None,
        engine: Engine = "fast",
        progress: Progress | None = None,
        nursery: Nursery | None = None,
    ) -> None:
        self._jobs, self._engine, self._progress = jobs, engine, progress
        self._nursery = nursery or Nursery()
        self._machines: dict[DescribeMachine, Machine] = {}

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._nursery.close()

    def wait_until_ready(self) -> None:
        """Returns once torch is imported, which is no part of any op's budget."""
        self._describe_machine(with_gpus=False)

    def _describe_machine(self, *, with_gpus: bool = True) -> Machine:
        request = DescribeMachine(with_gpus)
        if request not in self._machines:
            crew = Crew(self._nursery, Assignment(OpSource(), "cpu"), _SECONDS_TO_LIST_DEVICES)
            reply = crew.ask(request, fresh=True)
            if isinstance(reply, Failure):
                raise NurseryError(f"torch could not list this machine's devices: {reply.message}")
            self._machines[request] = reply
        return self._machines[request]

    def _check(
        self,
        plan: OpPlan,
        device: str | None,
        spare_jobs: threading.Semaphore,
        most_waiting: int,
        on_verdict: OnVerdict,
    ) -> OpResult:
        if plan.skip_reason or device is None:
            notes = [plan.skip_reason or f"The op needs {plan.device}, which this machine does not have."]
            return OpResult(
                plan.name,
                "skipped",
                None,
                False,
                reproduce=plan.reproduce,
                expect=plan.expect,
                notes=notes,
                declared_at=plan.declared_at,
            )
        plan, assignment = plan.started(), Assignment(plan.source, device)
        crew = Crew(self._nursery, assignment, plan.timeout, spare_jobs, most_waiting, plan.deadline)
        with closing(crew):
            say = partial(self._progress.stage, plan.name) if self._progress else lambda activity: None
            return investigate(plan, crew, device, self._engine, say, on_verdict)

    def _check_all(
        self,
        plans: Sequence[OpPlan],
        devices: Sequence[str | None],
        machine: Machine,
        jobs: int,
        results: dict[int, OpResult],
        on_verdict: OnVerdict,
    ) -> None:
        pending, lock = list(range(len(plans)))[::-1], threading.Lock()
        # A job with no op left to start lends itself to those still running.
        spare_jobs = threading.Semaphore(0)
        most_waiting = max(1, min(jobs // max(1, len(plans)), _jobs_per_gpu(machine)) - 1)

        def work() -> None:
            while True:
                with lock:
                    if not pending or self._nursery.stopping.is_set():
                        return spare_jobs.release()
                    position = pending.pop()
                results[position] = self._check(
                    plans[position], devices[position], spare_jobs, most_waiting, on_verdict
                )
                if self._progress:
                    self._progress.finished(results[position])

        with ThreadPoolExecutor(jobs) as threads:
            try:
                for future in [threads.submit(work) for _ in range(jobs)]:
                    future.result()
            except BaseException:
                self._nursery.stopping.set()
                raise

    def run(self, plans: Sequence[OpPlan], on_verdict: OnVerdict | None = None) -> Run:
        """Checks each op. An interrupt ends the session, and returns the ops that had earned a verdict.

        `on_verdict` gets the early verdicts in place of the session's progress.
        """
        on_verdict = on_verdict or (self._progress.judged if self._progress else lambda result: None)
        environment = installed_environment()
        results: dict[int, OpResult] = {}
        try:
            machine = self._describe_machine(with_gpus=any(plan.device != "cpu" for plan in plans))
            devices = [_device_for(plan, position, machine) for position, plan in enumerate(plans)]
            on_gpu = any(
                device != "cpu"
                for plan, device in zip(plans, devices, strict=True)
                if device and not plan.skip_reason
            )
            environment.update(torch=machine.torch, device=f"cuda ({machine.gpus[0]})" if on_gpu else "cpu")
            most_jobs = len(machine.gpus) * _jobs_per_gpu(machine) if on_gpu else _MOST_JOBS
            jobs = self._jobs or min(_cores(), most_jobs)
            self._check_all(plans, devices, machine, jobs, results, on_verdict)
            interrupted = self._nursery.stopping.is_set()
        except (KeyboardInterrupt, Stopped):
            interrupted = True
        return Run(environment, [results[position] for position in sorted(results)], interrupted)


def run_plans(
    plans: Sequence[OpPlan],
    *,
    jobs: int | None = None,
    engine: Engine = "fast",
    progress: Progress | None = None,
    nursery: Nursery | None = None,
) -> Run:
    with Session(jobs=jobs, engine=engine, progress=progress, nursery=nursery) as session:
        return session.run(plans)
