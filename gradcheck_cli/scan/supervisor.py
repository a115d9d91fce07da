"""Runs the script with a watcher in each of its processes, until all have said what they saw."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.launching import kill_group
from gradcheck_cli.model import OpResult
from gradcheck_cli.plan import OpPlan
from gradcheck_cli.scan.journal import FOLDER_VARIABLE, PREFIX_VARIABLE, Folder, Journal

_POLL_SECONDS = 0.05
_SECONDS_FOR_STRAGGLERS = 60.0  # without a step. A rank may be waiting for one that has been stopped.
_SECONDS_TO_LEAVE = 2.0
_STDERR = 2


class Examiner(Protocol):
    def get_ready(self) -> object:
        """Is told that there will be a custom op to examine."""

    def answer(self, journal: Journal) -> Mapping[str, OpPlan]:
        """Returns the plans that the process must examine itself."""


@dataclass(frozen=True)
class Program:
    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def words(self) -> list[str]:
        """What follows `python`, or the options of `scan`."""
        lead = ["-m"] if self.is_module else ["--"] if self.target.startswith("-") else []
        return [*lead, self.target, *self.arguments]


@dataclass
class Training:
    """One run of the script."""

    journals: list[Journal] = field(default_factory=list)
    steps: int = 0
    failure: str | None = None  # why the script failed
    results: dict[str, OpResult] = field(default_factory=dict)  # of the cases that it examined itself
    interrupted: bool = False


def launch(
    program: Program, folder: Folder, *, quiet: bool = False, settings: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts the script as `python` would. Its children inherit the watcher through their environment."""
    path = os.pathsep.join(
        filter(None, (str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")))
    )
    ours = {"PYTHONPATH": path, FOLDER_VARIABLE: str(folder.path), PREFIX_VARIABLE: sys.prefix}
    return subprocess.Popen(
        [sys.executable, "-u", *program.words],
        env={**os.environ, **ours, **(settings or {})},
        stdout=subprocess.DEVNULL if quiet else _STDERR,
        start_new_session=True,  # so that Ctrl-C stays ours to handle
    )


def train(
    folder: Folder, steps: int, start: Callable[[], subprocess.Popen[bytes]], examiner: Examiner
) -> Training:
    life = folder.hold("scan")
    folder.write("scan", "steps", steps)
    process, interrupted = start(), False
    try:
        allow_interrupts()
        _supervise(process, folder, examiner)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        code = process.poll()
        # A launcher goes first, or it would take the end of its workers for the end of the training.
        kill_group(process.pid)
        os.close(life)
        process.wait()
        _wait_for_exits(folder)
    journals = folder.journals()
    training = Training(
        sorted(journals.values(), key=lambda journal: journal.rank or 0), interrupted=interrupted
    )
    training.steps = max(map(folder.steps_of, journals), default=0)
    for pid in journals:
        training.results |= folder.read(pid, "results") or {}
    errors = [error for pid in (*journals, process.pid) if (error := folder.read(pid, "error"))]
    unfinished = any(journal.phase == "training" for journal in journals.values())
    if code or (errors and code is None) or (errors and unfinished):
        training.failure = errors[0] if errors else _describe(code or 1)
    return training


def _supervise(process: subprocess.Popen[bytes], folder: Folder, examiner: Examiner) -> None:
    answered: set[int] = set()
    progress, moved_at = 0, time.monotonic()
    while True:
        has_ended = process.poll() is not None
        journals = folder.journals()
        for pid, journal in journals.items():
            if journal.ops:
                examiner.get_ready()
            if journal.phase == "offering" and pid not in answered:
                folder.write(pid, "plans", dict(examiner.answer(journal)))
                answered.add(pid)
        busy = [
            journal for pid, journal in journals.items() if journal.phase != "done" and folder.is_held(pid)
        ]
        if (steps := sum(map(folder.steps_of, journals))) > progress or any(
            j.phase != "training" for j in busy
        ):
            progress, moved_at = steps, time.monotonic()
        if has_ended or any(journal.stopped for journal in journals.values()):
            is_stuck = time.monotonic() - moved_at > _SECONDS_FOR_STRAGGLERS
            if all(not journal.stopped and (is_stuck or not journal.backwards) for journal in busy):
                return
        time.sleep(_POLL_SECONDS)


def _wait_for_exits(folder: Folder) -> None:
    """Waits for the ranks that a launcher put in groups of their own. Each leaves as the scan's lock goes."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    while any(map(folder.is_held, folder.journals())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _describe(code: int) -> str:
    return f"It ended with exit status {code}." if code >= 0 else f"It died of {signal.Signals(-code).name}."
