"""A stand-in for an op's workers, which spares a test their processes."""

from dataclasses import replace

from gradcheck_cli.isolation.messages import Assignment, Failure
from gradcheck_cli.isolation.op_workers import VacateGpu
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.workers import worker


class ThisProcess:
    """Answers requests here, with their journals. Unless it poses as `isolated`, it gets no memory probe."""

    def __init__(self, plan, isolated=False):
        self.journal, self.isolated = [], isolated
        self.state = WorkerState(Assignment(plan.source, plan.device), record=self.journal.append)

    def ask(self, request, *, fresh=False):
        if isinstance(request, VacateGpu):
            return None
        self.journal.clear()
        reply = worker.answer(self.state, request)
        return replace(reply, journal=tuple(self.journal)) if isinstance(reply, Failure) else reply

    def map(self, work, items):
        return list(map(work, items))

    def limit_to(self, workers):
        pass
