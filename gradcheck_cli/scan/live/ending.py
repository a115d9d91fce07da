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
from gradcheck_cli.scan.journal import HUGE_WEIGHT, Phase, ScannedOp
from gradcheck_cli.scan.live.cases import live_call, make_case, save_trial
from gradcheck_cli.scan.live.choosing import choose
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.replay import compare_with_step
from gradcheck_cli.scan.live.samples import Sample, SampledOp
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.tape.copies import memory_of
from gradcheck_cli.torch_internals import has_compiled

_POLL_SECONDS = 0.02
_WORK = "replay of the recorded calls"
_IN_PROCESS = (
    "The op could not be copied to a worker process, so it was checked in the script's own, "
    "without the memory check."
)


@contextmanager
def undisturbed(folder: Folder) -> Iterator[None]:
    """Leaves the contexts in which the script was stopped, silences its code, and protects its files."""
    with ExitStack() as stack, protected(folder.path), torch.enable_grad(), torch.inference_mode(False):
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield


class OpsAlone:
    """Turns the recorded calls into cases for the command, and examines those that it hands back."""

    def __init__(self, scan: ScanContext, ops: Mapping[str, SampledOp], folder: Folder) -> None:
        self._scan, self._ops, self._folder = scan, ops, folder
        self._early: list[SampledOp] = []  # whose cases workers check during the replay of the steps
        self._samples: dict[str, Sample] = {}  # behind the cases, by their keys

    def before_replay(self) -> None:
        """Makes each call again alone, and prepares the cases that need nothing from the replay."""
        journal = self._scan.journal
        is_gpu_full = journal.gpu and 2 * journal.gpu_bytes > memory_of(torch.device(journal.device))
        if not is_gpu_full and not has_compiled():  # the replay of compiled code meets more calls
            self._early = [op for op in self._ops.values() if not _waits_for_replay(op)]
        with undisturbed(self._folder):
            for op in self._early:
                with self._scan.working(_WORK):
                    compare_with_step(self._scan, op)
                    self._prepare(op)
            self._enter("replaying")
            for op in self._late:
                with self._scan.working(_WORK):
                    compare_with_step(self._scan, op)
            _free_gpu_cache()

    def after_replay(self) -> None:
        """Offers the other cases, and waits to hear which of them all no worker can take."""
        folder, results = self._folder, dict[str, OpResult]()
        with undisturbed(folder):
            for op in self._late:
                with self._scan.working(_WORK):
                    self._prepare(op)
            _free_gpu_cache()
            self._enter("offering")
            while (plans := folder.read(os.getpid(), "plans")) is None and folder.is_held(COMMAND):
                time.sleep(_POLL_SECONDS)
            for key, plan in (plans or {}).items():
                with self._scan.working("checks in the script's process"):
                    results[key] = _examine(self._samples[key], plan)
                    folder.write(os.getpid(), "results", results)
        self._enter("done")

    @property
    def _late(self) -> list[SampledOp]:
        return [op for op in self._ops.values() if op not in self._early]

    def _enter(self, phase: Phase) -> None:
        self._scan.journal.phase = phase
        self._scan.publish()

    def _prepare(self, op: SampledOp) -> None:
        """Gives the op's entry in the journal its cases, or the reason why it has none."""
        seen, samples, op.samples = op.seen, op.samples, []
        if samples and not any(sample.outputs for sample in samples):
            return  # a call that never returned has only the case that was saved before it
        seen.cases = []
        if seen.needs_its_step:
            return
        is_judged = seen.is_confirmed or any("in_replay" in found.conditions for found in seen.findings)
        fitting = [sample for sample in samples if not (is_judged and _has_huge_weight(sample))]
        if op.used_outputs or not self._scan.journal.backwards:
            seen.cases = [self._case(sample, at) for at, sample in enumerate(choose(fitting))]
        if not samples:
            seen.obstacle = "its tensors are sparse, of a subclass, or inside a torch.func transform"
        elif not fitting:
            seen.obstacle = "its weights are too large"
        elif not seen.cases:
            seen.has_backward = bool(op.used_outputs)
            seen.obstacle = (
                "each recorded call has NaN in it" if op.used_outputs else "its backward never ran"
            )

    def _case(self, sample: Sample, number: int) -> ScannedOp:
        """Saves the call. An op's first is saved once more, as the trial of a worker's copy."""
        sample.state.restore()
        payload = self._folder.file(os.getpid(), f"{id(sample.op)}-{number}.payload")
        case = make_case(sample, payload)
        self._samples[case.key] = sample
        if case.payload and not number:
            return replace(case, trial=save_trial(sample, payload.with_suffix(".trial")))
        return case


def _has_huge_weight(sample: Sample) -> bool:
    return any(kept.is_parameter and kept.values.numel() > HUGE_WEIGHT for kept in sample.tensors)


def _waits_for_replay(op: SampledOp) -> bool:
    """Whether the replay of a step must first give it samples, or tell whether and how to check it."""
    return not op.samples or op.reaches_parameters or any(map(_has_huge_weight, op.samples))


def _free_gpu_cache() -> None:
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def _examine(sample: Sample, plan: OpPlan) -> OpResult:
    from gradcheck_cli.capture.live.in_process import InProcessRoute  # which imports every probe

    with sample.surroundings():
        return InProcessRoute(live_call(sample), _IN_PROCESS).examine(plan, lambda result: None)
