"""What every watch in a process shares: the step, the journal, and a guard around our own work."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.messages import spoils_process
from gradcheck_cli.model import Finding
from gradcheck_cli.scan.journal import Journal, Site
from gradcheck_cli.scan.live.sites import Sites
from gradcheck_cli.torch_internals.graph import outside_compiler

_CLOSE_STEPS = 2  # the second shows what the first left behind
_CLOSE_BACKWARDS = 8  # bounds that where a step accumulates many

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Ledger:
    def __init__(self, last_step: int, publish: Callable[[], None] = lambda: None) -> None:
        """`publish` writes the journal where it outlives a crash."""
        self.journal = Journal(str(torch.__version__))
        self.last_step, self.publish = last_step, publish
        self.step = 1
        self.sites = Sites()
        self._thread = threading.local()

    @property
    def is_close(self) -> bool:
        """Whether every saved tensor, gradient and node is watched now."""
        return self.step <= _CLOSE_STEPS and self.journal.backwards < _CLOSE_BACKWARDS

    @property
    def is_sampled(self) -> bool:
        """Whether custom ops' calls are recorded now. Values drift, so that recurs, but ever more seldom."""
        return self.step.bit_count() == 1 or self.step == self.last_step

    @property
    def is_busy(self) -> bool:
        """Whether this thread is at our own work, which is not to be watched."""
        return getattr(self._thread, "busy", False)

    def site(self, origin: object) -> Site:
        return self.sites.site(origin, self.step)

    def site_of(self, node: Any) -> Site:
        return self.sites.of_node(node, self.step)

    def report(self, found: Finding, op: str | None = None) -> None:
        if self.journal.add(found, op):
            self.publish()

    def did(self, subject: str) -> None:
        self.journal.checked += [subject] * (subject not in self.journal.checked)

    @contextmanager
    def working(self, work: str) -> Iterator[None]:
        """Surrounds our own work. An exception in it is reported as ours, and the script goes on."""
        with outside_compiler():
            before, self._thread.busy = self.is_busy, True
            try:
                yield
            except Exception as error:
                # A GPU reports a kernel's fault to whichever call comes next, so that one is the script's.
                if spoils_process(type(error).__name__, str(error)):
                    raise
                self.report(own_failure(work))
            finally:
                self._thread.busy = before

    def guarded(self, work: str, call: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
        @functools.wraps(call)
        def guarding(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
            with self.working(work):
                return call(*args, **kwargs)
            return None

        return guarding


@contextmanager
def quietly() -> Iterator[None]:
    """For running torch's ops once more: with no graph, and no warning that the script did not cause."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
