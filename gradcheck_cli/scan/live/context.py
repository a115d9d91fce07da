"""What every watch in a process shares: the step, the journal, and a guard around our own work."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.results.model import Finding
from gradcheck_cli.scan.journal import Journal, ScanSettings, Site, allows, kind_of
from gradcheck_cli.scan.live.sites import Sites
from gradcheck_cli.torch_internals import not_intercepting
from gradcheck_cli.torch_internals.graph import origin_of, outside_compiler

_CLOSE_STEPS = 2  # the second shows what the first left behind
_CLOSE_BACKWARDS = 8  # bounds that where a step accumulates many


class _Thread(threading.local):
    is_busy = False


class ScanContext:
    def __init__(self, settings: ScanSettings, publish: Callable[[], None] = lambda: None) -> None:
        """`publish` writes the journal where it outlives a crash."""
        self.journal = Journal(str(torch.__version__))
        self.settings, self.last_step, self.publish = settings, settings.steps, publish
        self.step, self.is_replaying = 1, False
        self.is_over = False
        self.saw_nan = False  # all that follows would be its echo
        self.sites = Sites()
        self._thread = _Thread()

    @property
    def is_busy(self) -> bool:
        """Whether this thread is at our own work, or captures a CUDA graph."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return is_capturing or self._thread.is_busy

    @property
    def is_watching(self) -> bool:
        return not (self.is_over or self.saw_nan or self.is_busy)

    @property
    def is_watching_closely(self) -> bool:
        """Whether every saved tensor, gradient and node is watched now."""
        return self.step <= _CLOSE_STEPS and self.journal.backwards < _CLOSE_BACKWARDS

    def samples(self, step: int) -> bool:
        """Whether that step's calls are recorded. Values drift, so that recurs, but ever more seldom."""
        return step.bit_count() == 1 or step == self.last_step

    @property
    def is_sampled(self) -> bool:
        return self.is_replaying or self.samples(self.step)

    @property
    def has_defect(self) -> bool:
        owned = [(found, op.name) for op in self.journal.ops.values() for found in op.findings]
        pairs = [*owned, *((found, None) for found in self.journal.findings)]
        return any(found.defect and not allows(self.settings.allow, found, op) for found, op in pairs)

    def site(self, origin: object) -> Site:
        return self.sites.site(origin, self.step)

    def site_of(self, node: Any) -> Site:
        return self.site(origin_of(node))

    def report(self, found: Finding, op: str | None = None) -> None:
        """Keeps the first finding of each kind at each line. `op` is the key of the custom op at fault."""
        findings = self.journal.ops[op].findings if op else self.journal.findings
        if kind_of(found) not in map(kind_of, findings):
            findings.append(found)
            self.publish()

    def did(self, subject: str) -> None:
        """Lists the subject among those that were checked."""
        if subject not in self.journal.checked:
            self.journal.checked.append(subject)

    @contextmanager
    def at_step(self, step: int) -> Iterator[None]:
        """Surrounds the replay of that step."""
        now, self.step, self.is_replaying = self.step, step, True
        try:
            yield
        finally:
            self.step, self.is_replaying = now, False

    @contextmanager
    def working(self, work: str) -> Iterator[None]:
        """Surrounds our own work. An exception in it is reported as ours, and the script goes on."""
        with outside_compiler(), not_intercepting():
            before, self._thread.is_busy = self._thread.is_busy, True
            try:
                yield
            except Exception as error:
                # A GPU reports a kernel's fault to whichever call comes next, so that one is the script's.
                if spoils_process(type(error).__name__, str(error)):
                    raise
                self.report(own_failure(work))
            finally:
                self._thread.is_busy = before

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside our own work, surrounds code of the script's that is to be watched."""
        before, self._thread.is_busy = self._thread.is_busy, False
        try:
            yield
        finally:
            self._thread.is_busy = before


@contextmanager
def quietly() -> Iterator[None]:
    """For running torch's ops once more: with no graph, and no warning that the script did not cause."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
