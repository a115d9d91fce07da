"""The kernels of one test: recorded as it runs, and judged when its report is made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Key, PytestItem
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.kernel_tests.examining import Examined, examine, why_nothing_to_judge
from gradcheck_cli.capture.kernel_tests.planting import Target, targets_of
from gradcheck_cli.capture.live import snapshot
from gradcheck_cli.capture.live.in_process import InProcessRoute
from gradcheck_cli.capture.live.recorder import record_for_probes
from gradcheck_cli.capture.routes import Route
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.tape.recording import Tape


@dataclass
class KernelVerdicts:
    results: list[OpResult] = field(default_factory=list)
    why_none: str = ""
    is_about_failure: bool = False  # the test failed of comparing what these results judge
    targets: list[list[Target]] = field(default_factory=list)  # for each result, where to plant errors


class Kernels:
    def __init__(self, log: CallLog, item: PytestItem, diagnoses: Diagnoses, baseline: Baseline) -> None:
        self._log, self._item, self._diagnoses, self._baseline = log, item, diagnoses, baseline
        self.tape = Tape()
        self._probed = self._judged = 0

    def verdicts(
        self, error: BaseException | None, *, everything: bool, compare_only: bool
    ) -> KernelVerdicts:
        """A test that passed is judged with `everything` or `compare_only`, or if the baseline knows it."""

        def plan_for(name: str) -> OpPlan | None:
            if not (error or everything or compare_only or self._baseline.knows(self._identity(name))):
                return None
            return self._item.adapt(
                OpPlan(name, OpSource(), op_names=(name, *name.split("+"))), failed=bool(error)
            )

        all_of_it = everything or not (error or compare_only)
        with protected(self._diagnoses.root):
            examined = examine(self.tape, error, plan_for, all_of_it=all_of_it, judged=self._judged)
        self._judged = len(self.tape.backwards)
        results = [self._completed(each) for each in examined]
        return KernelVerdicts(
            self._baseline.apply(results),
            "" if results else why_nothing_to_judge(self.tape),
            any(each.draft.is_about_failure for each in examined),
            [targets_of(each.side) for each in examined],
        )

    def _identity(self, name: str) -> str:
        return f"{self._item.selector}: {name}"

    def _completed(self, examined: Examined) -> OpResult:
        draft, call, records = examined.draft, examined.call, list[Record]()

        def prepare() -> tuple[CapturedCall, Sequence[Route]]:
            assert call is not None
            self._probed += 1
            log = CallLog.open(self._log.folder.path, self._item)
            records.append(record_for_probes(log, call, Key("kernel", self._probed), self._diagnoses.root))
            return records[-1].call, self._diagnoses.routes_to(records[-1])

        try:
            result = draft.result
            if call:
                here = InProcessRoute(call, None, lambda: protected(self._diagnoses.root))
                result = self._diagnoses.probing.completed(draft, prepare, here)
        finally:
            for record in records:
                if record.snapshot:
                    snapshot.release(record.snapshot)
        return replace(result, identity=self._identity(result.name), test=self._item.node_id)
