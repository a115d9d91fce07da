"""What a process does once its training is over, when there are no more numbers to keep unchanged."""

from __future__ import annotations

import io
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace

import torch

from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.scan.journal import HUGE_WEIGHT, ScannedOp, SeenOp
from gradcheck_cli.scan.live.cases import live_call, make_case, save_trial
from gradcheck_cli.scan.live.choosing import choose
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.replay import replay
from gradcheck_cli.scan.live.samples import Sample, SampledOp
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.tape.copies import memory_of
from gradcheck_cli.torch_internals import has_compiled

_POLL_SECONDS = 0.02
_IN_PROCESS = (
    "The op could not be copied to a worker process, so it was checked in the script's own, "
    "without the memory check."
)


@contextmanager
def undisturbed(folder: Folder) -> Iterator[None]:
    """Leaves the contexts in which the script was stopped, silences its code, and protects its files."""
    with ExitStack() as stack:
        stack.enter_context(protected(folder.path))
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
    return any(kept.is_parameter and kept.values.numel() > HUGE_WEIGHT for kept in sample.tensors)


def _free_gpu_cache() -> None:
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


class OpsAlone:
    """Turns the recorded calls into cases for the command, and examines those that it hands back."""

    def __init__(self, scan: ScanContext, ops: Mapping[str, SampledOp], folder: Folder) -> None:
        self._scan, self._ops, self._folder = scan, ops, folder
        self._prepared: set[SampledOp] = set()
        self._samples: dict[str, Sample] = {}  # behind the cases, by their keys

    def before_replay(self) -> None:
        """Makes each call again alone, and prepares the cases that workers can check during the replay."""
        scan, journal = self._scan, self._scan.journal
        is_gpu_full = journal.gpu and 2 * journal.gpu_bytes > memory_of(torch.device(journal.device))
        # The replay of compiled code meets more calls.
        ops = [] if is_gpu_full or has_compiled() else self._ops.values()
        ready = [op for op in ops if not op.reaches_parameters and not any(map(_is_too_large, op.samples))]
        with undisturbed(self._folder):
            for op in (each for each in ready if each.samples):
                self._compare_alone(op)
                self._prepare(op)
            journal.phase = "replaying"
            scan.publish()
            for op in self._ops.values():
                self._compare_alone(op)
            _free_gpu_cache()

    def _compare_alone(self, op: SampledOp) -> None:
        with self._scan.working("replay of the recorded calls"):
            for sample in () if self._scan.journal.ops[op.key].needs_its_step else op.samples:
                replay(self._scan, sample)

    def after_replay(self) -> None:
        """Offers the other cases, and waits to hear which of them all no worker can take."""
        scan, folder, results = self._scan, self._folder, dict[str, OpResult]()
        with undisturbed(folder):
            for op in (each for each in self._ops.values() if each not in self._prepared):
                self._prepare(op)
            _free_gpu_cache()
            scan.journal.phase = "offering"
            scan.publish()
            while (plans := folder.read(os.getpid(), "plans")) is None and folder.is_held(COMMAND):
                time.sleep(_POLL_SECONDS)
            for key, plan in (plans or {}).items():
                with scan.working("checks in the script's process"):
                    results[key] = _examine(self._samples[key], plan)
                    folder.write(os.getpid(), "results", results)
        scan.journal.phase = "done"
        scan.publish()

    def _prepare(self, op: SampledOp) -> None:
        seen = self._scan.journal.ops[op.key]
        with self._scan.working("replay of the recorded calls"):
            if seen.needs_its_step:
                seen.cases = []
            else:
                self._give_cases(op, seen)
        self._prepared.add(op)
        op.samples.clear()

    def _give_cases(self, op: SampledOp, seen: SeenOp) -> None:
        cases: list[ScannedOp] = []
        is_judged = seen.is_confirmed or any("in_replay" in found.conditions for found in seen.findings)
        if is_judged and op.samples:
            op.samples = [sample for sample in op.samples if not _is_too_large(sample)]
            seen.obstacle = None if op.samples else "its weights are too large"
        for sample in choose(op) if op.used_outputs or not self._scan.journal.backwards else ():
            sample.state.restore()
            payload = self._folder.file(os.getpid(), f"{id(op)}-{len(cases)}.payload")
            case = make_case(sample, payload)
            if case.payload and not cases:
                case = replace(case, trial=save_trial(sample, payload.with_suffix(".trial")))
            cases.append(case)
            self._samples[case.key] = sample
        # A call that never returned has only the case that was saved before it.
        if cases or any(sample.outputs for sample in op.samples) or seen.obstacle:
            seen.cases = cases
        if not seen.cases and not seen.obstacle:
            seen.has_backward = bool(op.used_outputs)
            seen.obstacle = (
                "each recorded call has NaN in it" if op.used_outputs else "its backward never ran"
            )


def _examine(sample: Sample, plan: OpPlan) -> OpResult:
    from gradcheck_cli.capture.live.in_process import InProcessRoute  # which imports every probe

    with sample.surroundings():
        return InProcessRoute(live_call(sample), _IN_PROCESS).examine(plan, lambda result: None)
