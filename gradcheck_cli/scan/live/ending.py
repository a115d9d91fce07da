"""What a process does once its training is over, when there are no more numbers to keep unchanged."""

from __future__ import annotations

import io
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace

import torch

from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.scan.journal import ScannedOp
from gradcheck_cli.scan.live.cases import live_call, make_case, save_trial
from gradcheck_cli.scan.live.choosing import choose
from gradcheck_cli.scan.live.ledger import Ledger
from gradcheck_cli.scan.live.replay import replay
from gradcheck_cli.scan.live.samples import Sample, SampledOp
from gradcheck_cli.supervision.folder import COMMAND, Folder

_POLL_SECONDS = 0.02
_MOST_WEIGHTS = 2**22
_IN_PROCESS = (
    "No worker could make a true copy of the op, so it was checked in the script's own process, "
    "where its memory cannot be guarded."
)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Sets aside the contexts in which the script was stopped, and what the ops print from now on."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_stdout(io.StringIO()))
        yield


def _is_too_large(sample: Sample) -> bool:
    """Whether it holds a weight, which cannot be cut, whose float64 copies would take gigabytes."""
    return any(kept.is_parameter and kept.values.numel() > _MOST_WEIGHTS for kept in sample.tensors)


def compare_with_calls_alone(ledger: Ledger, ops: Mapping[str, SampledOp]) -> None:
    for op in ops.values():
        for sample in () if ledger.journal.ops[op.key].needs_its_step else op.samples:
            replay(ledger, sample)


def prepare_cases(ledger: Ledger, op: SampledOp, folder: Folder, process: int) -> dict[str, Sample]:
    """Gives the op its cases. Returns the call behind each, by the case's key."""
    seen, behind = ledger.journal.ops[op.key], {}
    cases: list[ScannedOp] = []
    if seen.needs_its_step:
        seen.cases = []
        return {}
    if seen.is_confirmed:
        op.samples = [sample for sample in op.samples if not _is_too_large(sample)]
        seen.obstacle = None if op.samples else "its weights are too large"
    for choice in choose(op) if op.used_outputs or not ledger.journal.backwards else ():
        choice.sample.state.restore()
        payload = folder.file(process, f"{id(op)}-{len(cases)}.payload")
        case = make_case(choice.sample, choice.signature, payload)
        if case.payload and not cases:
            case = replace(case, trial=save_trial(choice.sample, payload.with_suffix(".trial")))
        cases.append(case)
        behind[case.key] = choice.sample
    # A call that never returned has only the case that was saved before it.
    if cases or any(sample.outputs for sample in op.samples) or seen.obstacle:
        seen.cases = cases
    if not seen.cases and not seen.obstacle:
        seen.has_backward = bool(op.used_outputs)
        seen.obstacle = "each recorded call has NaN in it" if op.used_outputs else "its backward never ran"
    return behind


def finish(ledger: Ledger, ops: Mapping[str, SampledOp], folder: Folder, process: int) -> None:
    """Offers the cases to the command, and examines those that it hands back."""
    behind: dict[str, Sample] = {}
    with undisturbed(), protected(folder.path):
        for op in ops.values():
            with ledger.working("replay of the recorded calls"):
                behind |= prepare_cases(ledger, op, folder, process)
            op.samples.clear()
        if torch.cuda.is_initialized():
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
        ledger.journal.phase = "offering"
        ledger.publish()
        while (plans := folder.read(process, "plans")) is None and folder.is_held(COMMAND):
            time.sleep(_POLL_SECONDS)
        results: dict[str, OpResult] = {}
        for key, plan in (plans or {}).items():
            with ledger.working("checks in the script's process"):
                if key in behind:
                    results[key] = _examine(behind[key], plan)
                    folder.write(process, "results", results)
    ledger.journal.phase = "done"
    ledger.publish()


def _examine(sample: Sample, plan: OpPlan) -> OpResult:
    from gradcheck_cli.capture.live.in_process import InProcessRoute  # which imports every probe

    with sample.surroundings():
        return InProcessRoute(live_call(sample), _IN_PROCESS).examine(plan, lambda result: None)
