"""A scan from the script's start to its results."""

from __future__ import annotations

import functools
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.capture.calls import PickledCall
from gradcheck_cli.plans.options import IN_PLACE, PlanOptions
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report.text import log_line
from gradcheck_cli.results.model import OpResult, Run
from gradcheck_cli.results.phrases import count
from gradcheck_cli.scan.journal import Journal, ScannedOp, ScanSettings, SeenOp
from gradcheck_cli.scan.results import OpEvidence
from gradcheck_cli.scan.step_result import step_result
from gradcheck_cli.scan.training import FOLDER, Training, shared_folder, train
from gradcheck_cli.scan.workers import ScanWorkers
from gradcheck_cli.session import Progress
from gradcheck_cli.supervision.folder import Folder
from gradcheck_cli.supervision.program import Program
from gradcheck_cli.supervision.secrets import without_secrets
from gradcheck_cli.system.environment import installed_environment

DEFAULT_STEPS = 20
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")
_PYTEST_HINT = "To judge tests that compare a kernel with a plain version, run: pytest --gradcheck-doctor-all"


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
        root = shared_folder() or Path(tempfile.mkdtemp(prefix="gradcheck-doctor-"))
        try:
            with closing(ScanWorkers(self.plan, self.jobs)) as workers:
                yield functools.partial(self._examine, self._train(root, workers), workers)
        finally:
            shutil.rmtree(root, ignore_errors=True)

    def plan(self, op: SeenOp, case: ScannedOp) -> OpPlan:
        """Returns a plan with no stock trials, since the user has no test whose failure needs explaining."""
        plan = OpPlan(
            op.name,
            PickledCall(case.payload) if case.payload else OpSource(),
            case.device,
            (case.dtype,),
            ("gradcheck", "gradgradcheck") if case.second_order else ("gradcheck",),
            settings=(),
            repeats=1,
            way_in="scan",
            op_names=(op.name,),
            timeout=self.timeout,
            max_error=self.max_error,
        )
        # Whether work in place harms this graph is judged in the step.
        return replace(self.options.apply(plan), allow=(*self.options.allow, *IN_PLACE))

    @property
    def command(self) -> str:
        flags = ["--steps", str(self.steps)] if self.steps != DEFAULT_STEPS else []
        flags += self.options.flags()
        flags += ["--timeout", f"{self.timeout:g}"] if self.timeout != OpPlan.timeout else []
        flags += ["--max-error", f"{self.max_error:g}"] if self.max_error != OpPlan.max_error else []
        return self.program.command("scan", flags)

    @property
    def name(self) -> str:
        """That of the script, also where a launcher such as torchrun starts it."""
        words = self.program.arguments if Path(self.program.target).name in _LAUNCHERS else ()
        modules = (word for flag, word in itertools.pairwise(words) if flag in ("-m", "--module"))
        files = (word for word in words if word.endswith(".py") and Path(word).is_file())
        return next(files, None) or next((word for word in modules if word[:1] != "-"), self.program.target)

    @property
    def _hints(self) -> list[str]:
        return [_PYTEST_HINT] if Path(self.program.target).name == "pytest" else []

    def _train(self, root: Path, workers: ScanWorkers) -> Training:
        begin = f"Running {log_line(self.name)} for real, for up to {count(self.steps, 'step')}"
        print(
            f"{begin}: it writes its files and checkpoints as usual.", *self._hints, sep="\n", file=sys.stderr
        )
        settings = ScanSettings(self.steps, self.options.allow, self.max_error, self.options.budget)
        training = train(self.program, Folder.create(root / FOLDER), settings, self.timeout, workers)
        print(log_line(self.program.without_secrets(training.written)), file=sys.stderr)
        return training

    def _examine(self, training: Training, workers: ScanWorkers, progress: Progress) -> Run:
        journals, results, interrupted = training.journals, training.results, training.interrupted
        if not interrupted:
            results, interrupted = workers.examine(results, progress)
        ops: list[OpResult] = []
        for key in dict.fromkeys(key for journal in journals for key in journal.ops):
            cases = [(case, results.get(case.key)) for case in workers.cases_of(key)]
            result = OpEvidence(key, journals, cases, self.options.allow).result()
            if result.defect or not interrupted or all(examined for _, examined in cases):
                is_shared = any(op.name == result.name for op in ops)
                ops.append(replace(result, name=key) if is_shared else result)
                progress.finished(without_secrets(ops[-1], self.program))
        step = step_result(self.name, training, ops, self.options.allow, self._hints)
        if step.defect or not training.interrupted:
            ops.append(step)
        ops = [replace(op, reproduce=self.command) if op.findings else op for op in ops]
        return Run(_environment(journals), [without_secrets(op, self.program) for op in ops], interrupted)


def _environment(journals: list[Journal]) -> dict[str, str]:
    environment = installed_environment()
    for journal in journals[:1]:
        environment.update(
            torch=journal.torch, device=f"cuda ({journal.gpu})" if journal.gpu else journal.device
        )
    return environment
