"""Runs many ops side by side, each with workers of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from gradcheck_cli.isolation.exclusive import ExclusiveGpu, ExclusiveGpuWorkers
from gradcheck_cli.isolation.fork_server import ForkServer, ForkServerError, Stopped
from gradcheck_cli.isolation.gpu_workers import GpuWorkers, Unconfirmed, WarmPool
from gradcheck_cli.isolation.messages import Assignment, DescribeMachine, Failure, Machine, Reply, Request
from gradcheck_cli.isolation.op_workers import NO_SHARE, OpWorkers, Result, Share
from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.plans.options import IN_PLACE
from gradcheck_cli.plans.plan import Engine, OpPlan, OpSource
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Run, Status
from gradcheck_cli.session.budget import Budgeted
from gradcheck_cli.session.devices import (
    default_jobs,
    device_for,
    fitted_to_rocm,
    gpu_index,
    name_devices,
    share_of_each,
)
from gradcheck_cli.session.investigation import OnVerdict, investigate, labelled
from gradcheck_cli.system import disk
from gradcheck_cli.system.environment import driver_variables, installed_environment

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


def _driver_view() -> str:
    """Returns a key for the variables that decide which GPUs there are."""
    return repr(sorted(driver_variables().items()))


def unchecked_for_room(plan: OpPlan, error: disk.DiskFull) -> OpResult:
    """Returns the result of an op that a full disk kept from being checked."""
    summary = f"Not checked, since {error}."
    found = Finding("inconclusive", None, None, summary, conditions={"disk_full": True})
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
        key = with_gpus, _driver_view()
        if key not in self._machines:
            no_op = Assignment(OpSource(), "cpu")
            with closing(OpWorkers(self._fork_server, no_op, _SECONDS_TO_LIST_DEVICES)) as workers:
                machine = workers.ask(DescribeMachine(with_gpus))
            if isinstance(machine, Failure):
                raise ForkServerError(f"torch could not list this machine's devices: {machine.message}")
            self._machines[key] = machine
        return self._machines[key]

    def _exclusive_gpu(self, device: str) -> ExclusiveGpu | None:
        if device == "cpu" or gpu_index(device) not in self._describe_machine().exclusive:
            return None
        return self._exclusive.setdefault((_driver_view(), gpu_index(device)), ExclusiveGpu())

    def _workers_for(self, plan: OpPlan, device: str, share: Share = NO_SHARE) -> OpWorkers:
        arguments = self._fork_server, Assignment(plan.source, device), plan.timeout, plan.deadline
        if gpu := self._exclusive_gpu(device):
            return ExclusiveGpuWorkers(gpu, *arguments)
        return OpWorkers(*arguments, share)

    def _keeps_warm(self, device: str) -> bool:
        """On the CPU a fresh worker is a quick fork."""
        return device != "cpu"

    def _in_warm_workers(
        self, work: Callable[[OpWorkers], Result], plan: OpPlan, device: str, share: Share = NO_SHARE
    ) -> Result:
        """On a GPU, does the work in a worker that another op has left. New ones confirm any trouble."""
        if self._exclusive_gpu(device) or not self._keeps_warm(device):
            with closing(self._workers_for(plan, device, share)) as workers:
                return work(workers)
        arguments = self._fork_server, Assignment(plan.source, device), plan.timeout, plan.deadline, share
        with suppress(Unconfirmed), closing(GpuWorkers(self._pool, *arguments)) as workers:
            return work(workers)
        with closing(GpuWorkers(self._pool, *arguments, inherits=False)) as workers:
            return work(workers)

    def ask(
        self, plan: OpPlan, request: Request[Reply], is_sound: Callable[[Reply], bool] | None = None
    ) -> Reply | Failure:
        """Makes one request in a new worker. Given `is_sound`, a kept worker's sound reply will do."""
        if is_sound is None:
            with closing(self._workers_for(plan, plan.device)) as workers:
                return Budgeted(workers, plan).ask(request)

        def answer(workers: OpWorkers) -> Reply | Failure:
            reply = Budgeted(workers, plan).ask(request)
            if not isinstance(reply, Failure) and is_sound(reply):
                workers.hand_on()
            elif workers.has_inherited:
                raise Unconfirmed
            return reply

        return self._in_warm_workers(answer, plan, plan.device)

    def _investigate(self, plan: OpPlan, device: str, on_verdict: OnVerdict, workers: OpWorkers) -> OpResult:
        """Returns the op's result, and hands its worker on to the next op if nothing can have harmed it."""

        def announce(result: OpResult) -> None:
            if workers.has_inherited and _needs_new_worker(result):
                raise Unconfirmed
            on_verdict(result)

        say = partial(self._progress.stage, plan.name) if self._progress else lambda activity: None
        result = investigate(plan, workers, device, self._engine, say, announce)
        was_cut = plan.seconds_left <= 0 or self._fork_server.stopping.is_set()
        if not was_cut and not _needs_new_worker(result):
            workers.hand_on()
        return result

    def _check(self, plan: OpPlan, device: str | None, share: Share, on_verdict: OnVerdict) -> OpResult:
        """Returns the result of one op, which may be skipped or have to wait for its GPU."""
        if device is None:
            why = plan.skip_reason or f"The op needs {plan.device}, which this machine does not have."
            return labelled(OpResult(plan.name, "skipped", None, False, notes=[why]), plan)
        exclusive = self._exclusive_gpu(device)
        with exclusive.turn if exclusive else nullcontext():  # waiting for it is no part of the budget
            plan = plan.started()
            try:
                work = partial(self._investigate, plan, device, on_verdict)
                result = self._in_warm_workers(work, plan, device, share)
            except disk.DiskFull as error:
                return unchecked_for_room(plan, error)
        if exclusive and any(_GPU_IS_BUSY in line for found in result.findings for line in found.evidence):
            return replace(result, notes=[*result.notes, _GPU_IS_HELD])
        return result

    def _in_parallel(self, check: Callable[[int], None], ops: int, jobs: int, share: Share) -> None:
        """Calls `check` on each op's position. A job with no op left lends itself to those still running."""
        pending = iter(range(ops))

        def work() -> None:
            for position in pending:
                if not self._fork_server.stopping.is_set():
                    check(position)
            share.spare_jobs.release()

        with ThreadPoolExecutor(jobs) as threads:
            try:
                for future in [threads.submit(work) for _ in range(jobs)]:
                    future.result()
            except BaseException:
                self.stop()
                raise

    def run(self, plans: Sequence[OpPlan], on_verdict: OnVerdict | None = None) -> Run:
        """Checks each op. An interrupt ends the session, and returns the ops that had earned a verdict.

        `on_verdict` gets the early verdicts in place of the session's progress.
        """
        announce = on_verdict or (self._progress.judged if self._progress else lambda result: None)
        environment = dict(self._installed)
        results: dict[int, OpResult] = {}

        def check(position: int) -> None:
            results[position] = self._check(plans[position], devices[position], share, announce)
            if self._progress:
                self._progress.finished(results[position])

        try:
            allow_interrupts()
            plans = list(map(fitted_to_rocm, plans))
            machine = self._describe_machine(with_gpus=any(plan.device != "cpu" for plan in plans))
            devices = [device_for(plan, position, machine) for position, plan in enumerate(plans)]
            used = set(filter(None, devices))
            environment.update(torch=machine.torch, device=name_devices(used, machine))
            jobs = self._jobs or default_jobs(used, machine)
            share = share_of_each(len(plans), jobs, machine)
            self._in_parallel(check, len(plans), jobs, share)
            interrupted = self._fork_server.stopping.is_set()
        except (KeyboardInterrupt, Stopped):
            interrupted = True
        return Run(environment, [results[position] for position in sorted(results)], interrupted)


def run_plans(plans: Sequence[OpPlan], **options: Any) -> Run:
    """Checks the ops in a session of their own, which gets the options."""
    with Session(**options) as session:
        return session.run(plans)
