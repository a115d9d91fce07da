"""A scan from the script's start to its results."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.capture.routes import CaptureSession
from gradcheck_cli.environment import installed_environment
from gradcheck_cli.messages import Failure
from gradcheck_cli.model import OpResult, Run
from gradcheck_cli.options import IN_PLACE, PlanOptions
from gradcheck_cli.plan import OpPlan, OpSource
from gradcheck_cli.scan import ranks
from gradcheck_cli.scan.journal import Case, Folder, Journal, SeenOp
from gradcheck_cli.scan.results import op_result, step_result
from gradcheck_cli.scan.supervisor import Program, Training, launch, train
from gradcheck_cli.session import Progress

DEFAULT_STEPS = 20
_JOBS_ON_A_GPU = 2  # each has a few workers, and together they should need no more memory than the model
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}


class _Stages:
    """Passes on a session's stages but not its results, of which an op may have several."""

    progress: Progress | None = None

    def stage(self, op: str, activity: str) -> None:
        if self.progress:
            self.progress.stage(op, activity)

    def judged(self, result: OpResult) -> None:
        pass

    def finished(self, result: OpResult) -> None:
        pass


@dataclass(frozen=True)
class Scan:
    program: Program
    steps: int = DEFAULT_STEPS
    options: PlanOptions = PlanOptions()  # noqa: RUF009 (it is frozen)
    timeout: float = OpPlan.timeout
    max_error: float = OpPlan.max_error
    jobs: int | None = None

    @contextmanager
    def recorded(self) -> Iterator[Callable[[Progress], Run]]:
        """Runs the script, which has the terminal to itself, and yields what examines its ops."""
        stages = _Stages()
        with _workplace() as root, closing(_Session(jobs=self.jobs, progress=stages)) as session:
            work = _Work(self, session)
            work.train(root)

            def examine(progress: Progress) -> Run:
                stages.progress = progress
                return work.examine(progress)

            yield examine

    def plan(self, op: SeenOp, case: Case) -> OpPlan:
        """Returns a plan with no stock trials, since the user has no test whose failure needs explaining."""
        plan = OpPlan(
            op.name,
            PickledCall(case.payload) if case.payload else OpSource(),
            "cuda" if case.device == "cuda:0" else case.device,
            (case.dtype,),
            ("gradcheck", "gradgradcheck") if case.second_order else ("gradcheck",),
            settings=(),
            repeats=1,
            timeout=self.timeout,
            max_error=self.max_error,
        )
        # Whether work in place harms this graph is judged in the step.
        return replace(self.options.apply(plan), allow=(*self.options.allow, *IN_PLACE))

    @property
    def command(self) -> str:
        flags = ["--steps", str(self.steps)] * (self.steps != DEFAULT_STEPS) + self.options.flags()
        flags += ["--timeout", f"{self.timeout:g}"] * (self.timeout != OpPlan.timeout)
        flags += ["--max-error", f"{self.max_error:g}"] * (self.max_error != OpPlan.max_error)
        return shlex.join(["gradcheck-doctor", "scan", *flags, *self.program.words])


class _Session(CaptureSession):
    def share_a_gpu(self) -> None:
        self._jobs = self._jobs or _JOBS_ON_A_GPU


@contextmanager
def _workplace() -> Iterator[Path]:
    root = ranks.shared_folder() or Path(tempfile.mkdtemp(prefix="gradcheck-doctor-"))
    try:
        yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)


class _Work:
    def __init__(self, scan: Scan, session: _Session) -> None:
        self._scan, self._session = scan, session
        self._trainings: list[Training] = []
        self._cases: dict[str, tuple[str, Case]] = {}  # by key, with the op's; one for all the ranks
        self._plans: dict[str, OpPlan] = {}  # of those that workers examine
        self._notes: list[str] = []

    def train(self, root: Path) -> None:
        first = self._run(root / "first")
        hidden = ", ".join(dict.fromkeys(name for journal in first.journals for name in journal.hidden))
        if not hidden or first.interrupted:
            return
        if ranks.shared_folder():
            self._notes.append(
                f"Not checked, since torch.compile hides it: {hidden}. Set TORCHDYNAMO_DISABLE=1."
            )
            return
        self._notes.append(
            f"The script was run a second time, uncompiled, since torch.compile hides {hidden}."
        )
        print(f"torch.compile hides {hidden}. Running the script again, uncompiled.", file=sys.stderr)
        self._run(root / "second", quiet=True, settings=_UNCOMPILED)

    def _run(self, path: Path, *, quiet: bool = False, settings: dict[str, str] | None = None) -> Training:
        path.mkdir(parents=True)
        folder, scan = Folder(path), self._scan
        training = train(
            folder,
            scan.steps,
            lambda: launch(scan.program, folder, quiet=quiet, settings=settings),
            self._answer,
        )
        self._trainings.append(training)
        # A process that died offered nothing, but saved its first calls before it made them.
        for journal in training.journals:
            for op, case in self._new_cases(journal):
                if case.payload:
                    self._plans[case.key] = scan.plan(op, case)
        return training

    def _new_cases(self, journal: Journal) -> Iterator[tuple[SeenOp, Case]]:
        for key, op in journal.ops.items():
            for case in op.cases:
                if case.key not in self._cases:
                    self._cases[case.key] = key, case
                    yield op, case

    def _answer(self, journal: Journal) -> dict[str, OpPlan]:
        """Takes the cases that a worker can load and run, and returns the others."""
        returned = {}
        loads: dict[str, bool] = {}
        for op, case in self._new_cases(journal):
            plan = self._scan.plan(op, case)
            if case.payload and op.name not in loads:
                reply = self._session.survey(plan)
                failure = reply if isinstance(reply, Failure) else reply.backward
                # A crash or a hang is the op's own, and safer in a worker.
                loads[op.name] = failure is None or (failure.spoils_worker and failure.stage != "load")
            (self._plans if case.payload and loads[op.name] else returned)[case.key] = plan
        return returned

    def examine(self, progress: Progress) -> Run:
        journals = [journal for training in self._trainings for journal in training.journals]
        results = {key: result for training in self._trainings for key, result in training.results.items()}
        interrupted = any(training.interrupted for training in self._trainings)
        if self._plans and not interrupted:
            if any(plan.device != "cpu" for plan in self._plans.values()):
                self._session.share_a_gpu()
            # The key tells the results apart, of which an interrupt may leave any out.
            keys = sorted(self._plans, key=lambda key: -self._cases[key][1].size)
            run = self._session.run([replace(self._plans[key], reproduce=key) for key in keys])
            results |= {result.reproduce: result for result in run.ops}
            interrupted = run.interrupted
        ops = []
        for key in dict.fromkeys(key for journal in journals for key in journal.ops):
            cases = [(case, results.get(case.key)) for owner, case in self._cases.values() if owner == key]
            seen = [(journal.rank, journal.ops[key]) for journal in journals if key in journal.ops]
            result = op_result(seen, cases, self._scan.options.allow)
            if result.defect or not interrupted or all(examined for _, examined in cases):
                is_shared = any(op.name == result.name for op in ops)
                ops.append(replace(result, name=key) if is_shared else result)
                progress.finished(ops[-1])
        step = step_result(self._scan.program.target, self._trainings, ops, self._notes)
        ops += [step] * (bool(step.defect) or not any(training.interrupted for training in self._trainings))
        ops = [replace(op, reproduce=self._scan.command) if op.findings else op for op in ops]
        return Run(_environment(journals), ops, interrupted)


def _environment(journals: list[Journal]) -> dict[str, str]:
    environment = installed_environment()
    for journal in journals[:1]:
        environment.update(
            torch=journal.torch, device=f"cuda ({journal.gpu})" if journal.gpu else journal.device
        )
    return environment
