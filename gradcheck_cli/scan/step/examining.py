"""Examines all that was recorded of the steps, and accounts for what could not be."""

from __future__ import annotations

import time
from collections.abc import Callable

from gradcheck_cli.results.model import Status
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.scan.journal import MOST_NAMED, STEP_GRADIENT
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.sites import named_parameters
from gradcheck_cli.scan.step.flow import report_flow
from gradcheck_cli.scan.step.following import BY_HAND, StepRecorder
from gradcheck_cli.scan.step.preparing import PreparedStep
from gradcheck_cli.scan.step.proving import StepProof
from gradcheck_cli.scan.step.ranks import Peers
from gradcheck_cli.scan.step.records import NoReplay, StepRecord


class _OutOfTime(BaseException):
    pass


def examine_steps(scan: ScanContext, steps: StepRecorder, on_replay: Callable[[], None]) -> None:
    journal, parameters = scan.journal, named_parameters(steps.accumulation.histories)
    names = {id(parameter): name for name, parameter in parameters}
    steps.accumulation.report()
    if journal.has_optimizer:
        frozen = [parameter for _, parameter in parameters if not parameter.requires_grad]
        report_flow(scan, steps.accumulation.histories.values(), steps.cuts, names, frozen)
    by_optimizer = {
        key: each for key, each in steps.records.items() if key != BY_HAND or len(steps.records) == 1
    }
    peers = Peers()
    if not peers.have_arrived():
        return journal.leave_out(STEP_GRADIENT, Status.FAILED, "not every rank came to the end of the steps")
    if peers.any(scan.has_defect):
        return journal.leave_out(STEP_GRADIENT, Status.BLOCKED, "the other findings must be fixed first")
    if not peers.any(by_optimizer):
        return journal.leave_out(STEP_GRADIENT, Status.FAILED, "no optimizer made an update")
    shape = [[[record.step for record in update] for update in each] for each in by_optimizer.values()]
    if any(other != shape for other in peers.each(shape)):
        obstacle = peers.first(next(iter(steps.obstacles.values()), None))
        return journal.leave_out(STEP_GRADIENT, Status.FAILED, obstacle or "the ranks made different steps")
    # It stands if a replay kills the process, or never ends.
    journal.leave_out(STEP_GRADIENT, Status.FAILED, "its replay crashed or hung")
    scan.publish()
    deadline, failures = time.monotonic() + (scan.settings.budget or float("inf")), []

    def replaying() -> None:
        on_replay()
        if peers.count == 1 and time.monotonic() > deadline:
            raise _OutOfTime

    try:
        for key, updates in by_optimizer.items():
            reasons = [_examine(scan, update, names, peers, replaying) for update in updates]
            if all(reasons):
                failures.append((Status.FAILED, next(filter(None, reasons), None) or steps.obstacles[key]))
                continue
            for update, why in zip(updates, reasons, strict=True):
                if why:  # one update that is proven is enough
                    journal.leave_out(f"step {update[0].step}", Status.NOT_APPLICABLE, why)
    except _OutOfTime:
        failures.append((Status.CURTAILED if journal.proven_steps else Status.CUT, "the budget ran out"))
    journal.mark_checked(STEP_GRADIENT)
    for status, why in failures:
        journal.leave_out(STEP_GRADIENT, status, why)
    return None


def _examine(
    scan: ScanContext,
    records: list[StepRecord],
    names: dict[int, str],
    peers: Peers,
    on_replay: Callable[[], None],
) -> str | None:
    """Examines one update of one optimizer. Returns why that could not be done, if so."""
    journal = scan.journal
    if peers.any(scan.has_defect):
        return None
    for record in records:
        taken: set[str] = set()
        for at, trained in enumerate(record.trained):
            name = names.get(id(trained.parameter), f"parameter {at}")
            trained.name = f"{name} (parameter {at})" if name in taken else name
            taken.add(name)
        try:
            with scan.at_step(record.step):
                proof = StepProof(PreparedStep(scan, record, peers, on_replay))
                peers.together(proof.run)
        except NoReplay as error:
            return str(error)
        if noisy := peers.first(proof.too_noisy):
            return f"finite differences were too noisy for {listed(noisy, MOST_NAMED)}"
        journal.proven_steps.add(record.step)
        journal.resolution = max(journal.resolution or 0.0, proof.resolution)
        scan.did("gradient")
    return None
