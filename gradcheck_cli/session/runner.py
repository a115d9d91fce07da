"""Runs many ops side by side, each with workers of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from gradcheck_cli.isolation.exclusive import ExclusiveGpu, ExclusiveGpuWorkers, FindExclusiveGpus
from gradcheck_cli.isolation.fork_server import ForkServer, ForkServerError, Stopped
from gradcheck_cli.isolation.gpu_workers import GpuWorkers, Unconfirmed, WarmPool
from gradcheck_cli.isolation.messages import Assignment, DescribeMachine, Failure, Machine, Reply, Request
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.isolation.process import usable_cores
from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import Engine, OpPlan, OpSource
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Run, Status
from gradcheck_cli.session.budget import Budgeted
from gradcheck_cli.session.devices import device_for, fitted_to_rocm, gpu_index, jobs_per_gpu, name_devices
from gradcheck_cli.session.examination import Say
from gradcheck_cli.session.investigation import OnVerdict, investigate
from gradcheck_cli.system import disk
from gradcheck_cli.system.environment import driver_variables, installed_environment

_MOST_JOBS = 16
_MOST_SHARES = 3  # of the cores; few ops need more than one worker's imports, so their shares may overlap
_SECONDS_TO_LIST_DEVICES = 120  # it may have to start CUDA
_GPU_IS_BUSY = "busy or unavailable"  # in CUDA's words
_GPU_IS_HELD = (
    "The GPU is in exclusive-process mode, so no worker can open it while another process has it. If that is "
    "the one that made this call, run it under gradcheck-doctor watch, which waits for the script to end."
)


class Progress(Protocol):
    """Is told how a run goes, from several threads."""

    def stage(self, op: str, activity: str) -> None: ...

    def judged(self, result: OpResult) -> None:
        """Gets a verdict that is known while its fix has yet to run."""

    def finished(self, result: OpResult) -> None: ...


class _Share(NamedTuple):
    """What one op may use beside its own job."""

    spare_jobs: threading.Semaphore | None = None
    most_waiting: int = 0
    spare_cores: int = 0


_NO_SHARE = _Share()


def _driver_view() -> str:
    """Returns a key for the variables that decide which GPUs there are."""
    return repr(sorted(driver_variables().items()))


def unchecked_for_room(plan: OpPlan, error: disk.DiskFull) -> OpResult:
    """Returns the result of an op that a full disk kept from being checked."""
    found = Finding(
        "inconclusive", None, None, f"Not checked, since {error}.", conditions={"disk_full": True}
    )
    blank = OpResult(plan.name, "pass", None, False, [found], fix=Fix(disk.ADVICE), reproduce=plan.reproduce)
    owed = Obligation(plan.name, Status.FAILED, str(error))
    return decide(replace(blank, declared_at=plan.declared_at), [owed])


def _needs_new_worker(result: OpResult) -> bool:
    """Whether a worker's past could explain a finding, or the finding could harm that worker's next op."""
    return any(found.defect is not False and found.rule not in IN_PLACE for found in result.findings)


class Session:
    """Runs plans, and keeps torch imported between runs."""

    def __init__(
        self,
        *,
        jobs: int | None = None,
        engine: Engine = "fast",
        progress: Progress | None = None,
        fork_server: ForkServer | None = None,
    ) -> None:
        self._jobs, self._engine, self._progress = jobs, engine, progress
        self._fork_server = fork_server or ForkServer()
        self._pool = WarmPool()
        self._installed = installed_environment()
        self._machines: dict[tuple[bool, str], Machine] = {}
        self._exclusive: dict[tuple[str, int], ExclusiveGpu] = {}

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()
        self._fork_server.close()

    @property
    def scratch(self) -> Path:
        """The one folder in which its workers may write."""
        return self._fork_server.scratch

    def stop(self) -> None:
        """Ends the work of every thread that uses this session."""
        self._fork_server.stopping.set()

    def takes_turns(self, devices: Iterable[str]) -> bool:
        """Whether any of these devices serves only one process at a time."""
        return any(map(self._exclusive_gpu, devices))

    def environment(self, devices: Iterable[str]) -> dict[str, str]:
        """Returns the environment that a run on these devices would report."""
        environment = self.run([]).environment
        if gpus := [device for device in devices if device != "cpu"]:
            environment["device"] = name_devices(gpus, self._describe_machine())
        return environment

    def wait_until_ready(self) -> None:
        """Returns once torch is imported, which is no part of any op's budget."""
        self._describe_machine(with_gpus=False)

    def _describe_machine(self, *, with_gpus: bool = True) -> Machine:
        view = _driver_view()
        if (with_gpus, view) not in self._machines:
            with closing(
                OpWorkers(self._fork_server, Assignment(OpSource(), "cpu"), _SECONDS_TO_LIST_DEVICES)
            ) as workers:
                machine = workers.ask(DescribeMachine(with_gpus))
                if isinstance(machine, Failure):
                    raise ForkServerError(f"torch could not list this machine's devices: {machine.message}")
                found = workers.ask(FindExclusiveGpus(len(machine.gpus))) if machine.gpus else frozenset()
            for index in () if isinstance(found, Failure) else found:
                self._exclusive.setdefault((view, index), ExclusiveGpu())
            self._machines[with_gpus, view] = machine
        return self._machines[with_gpus, view]

    def _exclusive_gpu(self, device: str) -> ExclusiveGpu | None:
        if device == "cpu":
            return None
        self._describe_machine()
        return self._exclusive.get((_driver_view(), gpu_index(device)))

    def _workers_for(
        self, plan: OpPlan, device: str, share: _Share = _NO_SHARE, *, warm: bool = False
    ) -> OpWorkers:
        assignment = Assignment(plan.source, device)
        if gpu := self._exclusive_gpu(device):
            return ExclusiveGpuWorkers(gpu, self._fork_server, assignment, plan.timeout, plan.deadline)
        arguments = (
            self._fork_server,
            assignment,
            plan.timeout,
            share.spare_jobs,
            share.most_waiting,
            plan.deadline,
        )
        if warm and self._keeps_warm(device):
            return GpuWorkers(self._pool, *arguments, spare_cores=share.spare_cores)
        return OpWorkers(*arguments)

    def _keeps_warm(self, device: str) -> bool:
        """On the CPU a fresh worker is a quick fork."""
        return device != "cpu"

    def _investigate(
        self, plan: OpPlan, device: str, share: _Share, say: Say, on_verdict: OnVerdict
    ) -> OpResult:
        """On a GPU, screens the op in a worker that another has left. A new one confirms any trouble."""
        with closing(self._workers_for(plan, device, share, warm=True)) as workers:

            def announce(result: OpResult) -> None:
                if workers.has_inherited and _needs_new_worker(result):
                    raise Unconfirmed
                on_verdict(result)

            result = workers.confirming(
                partial(investigate, plan, workers, device, self._engine, say, announce)
            )
            if (
                not _needs_new_worker(result)
                and plan.seconds_left > 0
                and not self._fork_server.stopping.is_set()
            ):
                workers.hand_on()
            return result

    def ask(
        self, plan: OpPlan, request: Request[Reply], is_sound: Callable[[Reply], bool] | None = None
    ) -> Reply | Failure:
        """Makes one request in a new worker. Given `is_sound`, a kept worker's sound reply will do."""
        with closing(self._workers_for(plan, plan.device, warm=is_sound is not None)) as workers:

            def answer() -> Reply | Failure:
                reply = Budgeted(workers, plan).ask(request)
                if is_sound and not isinstance(reply, Failure) and is_sound(reply):
                    workers.hand_on()
                elif workers.has_inherited:
                    raise Unconfirmed
                return reply

            return workers.confirming(answer)

    def _check(self, plan: OpPlan, device: str | None, share: _Share, on_verdict: OnVerdict) -> OpResult:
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
        say = partial(self._progress.stage, plan.name) if self._progress else lambda activity: None
        exclusive = self._exclusive_gpu(device)
        with exclusive.turn if exclusive else nullcontext():  # waiting for it is no part of the budget
            plan = plan.started()
            try:
                result = self._investigate(plan, device, share, say, on_verdict)
            except disk.DiskFull as error:
                return unchecked_for_room(plan, error)
        if exclusive and any(_GPU_IS_BUSY in line for found in result.findings for line in found.evidence):
            return replace(result, notes=[*result.notes, _GPU_IS_HELD])
        return result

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
        most_waiting = max(1, min(jobs // max(1, len(plans)), jobs_per_gpu(machine)) - 1)
        share = _Share(
            spare_jobs, most_waiting, usable_cores() // max(1, min(jobs, len(plans), _MOST_SHARES)) - 1
        )

        def work() -> None:
            while True:
                with lock:
                    if not pending or self._fork_server.stopping.is_set():
                        return spare_jobs.release()
                    position = pending.pop()
                results[position] = self._check(plans[position], devices[position], share, on_verdict)
                if self._progress:
                    self._progress.finished(results[position])

        with ThreadPoolExecutor(jobs) as threads:
            try:
                for future in [threads.submit(work) for _ in range(jobs)]:
                    future.result()
            except BaseException:
                self._fork_server.stopping.set()
                raise

    def run(self, plans: Sequence[OpPlan], on_verdict: OnVerdict | None = None) -> Run:
        """Checks each op. An interrupt ends the session, and returns the ops that had earned a verdict.

        `on_verdict` gets the early verdicts in place of the session's progress.
        """
        on_verdict = on_verdict or (self._progress.judged if self._progress else lambda result: None)
        environment = dict(self._installed)
        results: dict[int, OpResult] = {}
        try:
            allow_interrupts()
            plans = list(map(fitted_to_rocm, plans))
            machine = self._describe_machine(with_gpus=any(plan.device != "cpu" for plan in plans))
            devices = [device_for(plan, position, machine) for position, plan in enumerate(plans)]
            used = [
                device for plan, device in zip(plans, devices, strict=True) if device and not plan.skip_reason
            ]
            environment.update(torch=machine.torch, device=name_devices(used, machine))
            on_gpu = any(device != "cpu" for device in used)
            most_jobs = len(machine.gpus) * jobs_per_gpu(machine) if on_gpu else _MOST_JOBS
            jobs = self._jobs or min(usable_cores(), most_jobs)
            self._check_all(plans, devices, machine, jobs, results, on_verdict)
            interrupted = self._fork_server.stopping.is_set()
        except (KeyboardInterrupt, Stopped):
            interrupted = True
        return Run(environment, [results[position] for position in sorted(results)], interrupted)


def run_plans(
    plans: Sequence[OpPlan],
    *,
    jobs: int | None = None,
    engine: Engine = "fast",
    progress: Progress | None = None,
    fork_server: ForkServer | None = None,
) -> Run:
    with Session(jobs=jobs, engine=engine, progress=progress, fork_server=fork_server) as session:
        return session.run(plans)
