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
from gradcheck_cli.scan.journal import Journal, ScanSettings, Site, allows
from gradcheck_cli.scan.live.sites import Sites
from gradcheck_cli.torch_internals import not_intercepting
from gradcheck_cli.torch_internals.graph import origin_of, outside_compiler

_CLOSE_STEPS = 2  # the second shows what the first left behind
_CLOSE_BACKWARDS = 8  # bounds that where a step accumulates many


class ScanContext:
    def __init__(self, settings: ScanSettings, publish: Callable[[], None] = lambda: None) -> None:
        """`publish` writes the journal where it outlives a crash."""
        self.journal = Journal(str(torch.__version__))
        self.settings, self.last_step, self.publish = settings, settings.steps, publish
        self.step, self.is_replaying = 1, False
        self.sites = Sites()
        self._thread = threading.local()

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
    def is_busy(self) -> bool:
        """Whether nothing is to be watched now: this thread is at our own work, or captures a CUDA graph."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return is_capturing or getattr(self._thread, "busy", False)

    @property
    def has_defect(self) -> bool:
        owners = [
            (None, self.journal.findings),
            *((op.name, op.findings) for op in self.journal.ops.values()),
        ]
        return any(f.defect and not allows(self.settings.allow, f, name) for name, own in owners for f in own)

    @contextmanager
    def at_step(self, step: int) -> Iterator[None]:
        """Surrounds the replay of that step."""
        now, self.step, self.is_replaying = self.step, step, True
        try:
            yield
        finally:
            self.step, self.is_replaying = now, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside our own work, surrounds code of the script's that is to be watched."""
        before, self._thread.busy = getattr(self._thread, "busy", False), False
        try:
            yield
        finally:
            self._thread.busy = before

    def site(self, origin: object) -> Site:
        return self.sites.site(origin, self.step)

    def site_of(self, node: Any) -> Site:
        return self.site(origin_of(node))

    def report(self, found: Finding, op: str | None = None) -> None:
        if self.journal.add(found, op):
            self.publish()

    def did(self, subject: str) -> None:
        if subject not in self.journal.checked:
            self.journal.checked.append(subject)

    @contextmanager
    def working(self, work: str) -> Iterator[None]:
        """Surrounds our own work. An exception in it is reported as ours, and the script goes on."""
        with outside_compiler(), not_intercepting():
            before, self._thread.busy = getattr(self._thread, "busy", False), True
            try:
                yield
            except Exception as error:
                # A GPU reports a kernel's fault to whichever call comes next, so that one is the script's.
                if spoils_process(type(error).__name__, str(error)):
                    raise
                self.report(own_failure(work))
            finally:
                self._thread.busy = before


@contextmanager
def quietly() -> Iterator[None]:
    """For running torch's ops once more: with no graph, and no warning that the script did not cause."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
