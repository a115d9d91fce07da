"""A scan from the script's start to its results."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.environment import installed_environment
from gradcheck_cli.model import OpResult, Run
from gradcheck_cli.options import IN_PLACE, PlanOptions
from gradcheck_cli.phrases import count
from gradcheck_cli.plan import OpPlan, OpSource
from gradcheck_cli.report.text import log_line
from gradcheck_cli.scan import ranks
from gradcheck_cli.scan.journal import Case, Journal, SeenOp
from gradcheck_cli.scan.results import op_result, step_result
from gradcheck_cli.scan.training import Training, train
from gradcheck_cli.scan.workers import Workers
from gradcheck_cli.session import Progress
from gradcheck_cli.supervision.folder import Folder
from gradcheck_cli.supervision.program import Program
from gradcheck_cli.supervision.secrets import without_secrets

DEFAULT_STEPS = 20
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}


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
        with _workplace() as root, closing(Workers(self.plan, self.jobs)) as workers:
            work = _Work(self, workers)
            work.train(root)
            yield work.examine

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
            way_in="scan",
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
        return self.program.command("scan", flags)


@contextmanager
def _workplace() -> Iterator[Path]:
    root = ranks.shared_folder() or Path(tempfile.mkdtemp(prefix="gradcheck-doctor-"))
    try:
        yield root
    finally:
        shutil.rmtree(root, ignore_errors=True)


class _Work:
    def __init__(self, scan: Scan, workers: Workers) -> None:
        self._scan, self._workers = scan, workers
        self._trainings: list[Training] = []
        self._notes: list[str] = []

    def train(self, root: Path) -> None:
        scan = self._scan
        print(
            f"Running {log_line(scan.program.target)} for real, for up to {count(scan.steps, 'step')}: "
            "it writes its files and checkpoints as usual.",
            file=sys.stderr,
        )
        first = self._run(root / "first")
        print(log_line(scan.program.without_secrets(first.written)), file=sys.stderr)
        hidden = ", ".join(dict.fromkeys(name for journal in first.journals for name in journal.hidden))
        if not hidden or first.interrupted:
            return
        if ranks.shared_folder():
            self._notes.append(
                f"Not checked, since torch.compile hides it: {hidden}. Set TORCHDYNAMO_DISABLE=1."
            )
            return
        self._notes.append(
            f"The script ran again, uncompiled and writing no file, since torch.compile hides {hidden}."
        )
        print(
            f"torch.compile hides {hidden}. Running the script again, uncompiled and writing no file.",
            file=sys.stderr,
        )
        self._run(root / "second", _UNCOMPILED)

    def _run(self, path: Path, settings_for_repeat: dict[str, str] | None = None) -> Training:
        scan = self._scan
        training = train(
            scan.program, Folder.create(path), scan.steps, scan.timeout, self._workers, settings_for_repeat
        )
        self._trainings.append(training)
        for journal in training.journals:
            self._workers.take_rest(journal)
        return training

    def examine(self, progress: Progress) -> Run:
        journals = [journal for training in self._trainings for journal in training.journals]
        results = {key: result for training in self._trainings for key, result in training.results.items()}
        interrupted = any(training.interrupted for training in self._trainings)
        if not interrupted:
            results, interrupted = self._workers.examine(results, progress)
        ops: list[OpResult] = []
        for key in dict.fromkeys(key for journal in journals for key in journal.ops):
            cases = [(case, results.get(case.key)) for case in self._workers.cases_of(key)]
            seen = [(journal.rank, journal.ops[key]) for journal in journals if key in journal.ops]
            result = op_result(seen, cases, self._scan.options.allow)
            if result.defect or not interrupted or all(examined for _, examined in cases):
                is_shared = any(op.name == result.name for op in ops)
                ops.append(replace(result, name=key) if is_shared else result)
                progress.finished(without_secrets(ops[-1], self._scan.program))
        step = step_result(self._scan.program.target, self._trainings, ops, self._notes)
        ops += [step] * (bool(step.defect) or not any(training.interrupted for training in self._trainings))
        ops = [replace(op, reproduce=self._scan.command) if op.findings else op for op in ops]
        ops = [without_secrets(op, self._scan.program) for op in ops]
        return Run(_environment(journals), ops, interrupted)


def _environment(journals: list[Journal]) -> dict[str, str]:
    environment = installed_environment()
    for journal in journals[:1]:
        environment.update(
            torch=journal.torch, device=f"cuda ({journal.gpu})" if journal.gpu else journal.device
        )
    return environment
