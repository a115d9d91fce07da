"""The kernels of one test: recorded as it runs, and judged when its report is made."""

from __future__ import annotations

import functools
from dataclasses import replace

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import Key, PytestItem
from gradcheck_cli.capture.kernel_tests.examining import Examined, examine, why_nothing_to_judge
from gradcheck_cli.capture.live import snapshot
from gradcheck_cli.capture.live.in_process import InProcessRoute
from gradcheck_cli.capture.live.recorder import record_for_probes
from gradcheck_cli.capture.plugin.reports import PASSED
from gradcheck_cli.capture.plugin.settings import PluginState
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.tape.recording import Tape


class Kernels:
    """Holds one test's tape, and judges the kernels on it."""

    def __init__(self, log: CallLog, item: PytestItem, state: PluginState) -> None:
        self._log, self._item, self._state = log, item, state
        self.tape = Tape()
        self.examined: list[Examined] = []  # one for each of the latest results
        self.why_none = PASSED
        self._probed = self._judged = 0

    def results(self, error: BaseException | None) -> list[OpResult]:
        """Judges the kernels of a test that failed with `error`, or that passed and is asked for."""
        settings, baseline = self._state.settings, self._state.baseline
        is_asked = bool(error or settings.probe_passing or settings.strength)
        if not (is_asked or settings.baseline):
            return []

        def adapt(plan: OpPlan) -> OpPlan | None:
            is_wanted = is_asked or baseline.knows(self._item.identity_of(plan.name))
            return self._item.adapt(plan, failed=bool(error)) if is_wanted else None

        thorough = settings.probe_passing or not is_asked
        with protected(self._state.diagnoses.root):
            self.examined = examine(self.tape, error, adapt, thorough=thorough, judged=self._judged)
        self._judged = len(self.tape.backwards)
        self.why_none = why_nothing_to_judge(self.tape) if is_asked else PASSED
        return baseline.apply(list(map(self._completed, self.examined)))

    def _completed(self, examined: Examined) -> OpResult:
        """Returns the kernel's result with the checks that need workers."""
        result, root = examined.draft.result, self._state.diagnoses.root
        if call := examined.call:
            self._probed += 1
            key = Key("kernel", self._probed)

            @functools.cache
            def record() -> Record:
                return record_for_probes(CallLog.open(self._log.folder.path, self._item), call, key, root)

            try:
                here = InProcessRoute(call, None, lambda: protected(root))
                result = self._state.diagnoses.kernel_probes.complete(examined.draft, record, here)
            finally:
                snapshot.release(self._log.path(key, "snapshot"))
        return replace(result, identity=self._item.identity_of(result.name), test=self._item.node_id)
