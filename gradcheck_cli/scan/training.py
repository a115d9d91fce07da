"""Runs the script with a watcher in each of its processes, until all have said what they saw."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.scan.journal import Journal, ScanSettings, journals_in, steps_made
from gradcheck_cli.scan.workers import ScanWorkers
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.program import Program, Task
from gradcheck_cli.supervision.running import Running, describe_exit
from gradcheck_cli.supervision.writes import describe_files
from gradcheck_cli.system.disk import DiskFull

OBSERVER = "gradcheck_cli.scan.live.watcher:start"
FOLDER = "training"
_POLL_SECONDS = 0.05
_SECONDS_FOR_STRAGGLERS = 60.0  # without a step. A rank may be waiting for one that has been stopped.


@dataclass
class Training:
    """One run of the script."""

    journals: list[Journal] = field(default_factory=list)
    steps: int = 0
    failure: str | None = None  # why the script failed
    results: dict[str, OpResult] = field(default_factory=dict)  # of the cases that it examined itself
    interrupted: bool = False
    full_disk: DiskFull | None = None
    written: str = ""  # a sentence on its files
    cut_short: list[str] = field(default_factory=list)  # one on each write that the stop could not wait for


def train(
    program: Program, folder: Folder, settings: ScanSettings, patience: float, workers: ScanWorkers
) -> Training:
    folder.hold(COMMAND)
    folder.write(COMMAND, "settings", settings)
    training = Training()
    with Running(program, folder, Task(OBSERVER, patience)) as run:
        try:
            allow_interrupts()
            _supervise(run, workers, patience)
        except KeyboardInterrupt:
            training.interrupted = True
        except DiskFull as full:
            training.full_disk = full
        folder.mark(COMMAND, "over")
    _wait_for_other_ranks(folder, patience)
    run.check_health()
    journals = journals_in(folder)
    training.journals = sorted(journals.values(), key=lambda journal: journal.rank or 0)
    for journal in training.journals:
        workers.take(journal)
    training.steps = max((steps_made(folder, process) for process in journals), default=0)
    training.written, training.cut_short = describe_files(run.files_written()), run.cut_short()
    training.full_disk = training.full_disk or run.full_disk
    for process in journals:
        training.results |= folder.read(process, "results") or {}
    errors = [error for process in (*journals, None) if (error := run.error_in(process))]
    unfinished = any(journal.phase == "training" for journal in journals.values())
    if (code := run.exit_code) or (errors and (code is None or unfinished)):
        training.failure = errors[0] if errors else f"It ended with {describe_exit(code or 1)}."
    return training


def _supervise(run: Running, workers: ScanWorkers, patience: float) -> None:
    folder, answered = run.folder, set[int]()
    progress, moved_at = 0, time.monotonic()
    while not folder.ran_out_of_room:
        has_ended = run.poll(_POLL_SECONDS)
        run.check_health()
        journals = journals_in(folder)
        for process, journal in journals.items():
            if journal.ops:
                workers.get_ready()
            if journal.phase == "replaying":
                workers.begin(journal)
            if journal.phase == "offering" and process not in answered:
                folder.write(process, "plans", workers.answer(journal))
                answered.add(process)
        busy = [
            each for process, each in journals.items() if each.phase != "done" and folder.is_held(process)
        ]
        steps = sum(steps_made(folder, process) for process in journals)
        work = steps + sum(len(folder.appended(process, "replays")) for process in journals)
        if work > progress or any(journal.phase == "offering" for journal in busy):
            progress, moved_at = work, time.monotonic()
        waited = time.monotonic() - moved_at
        if any(journal.phase == "replaying" for journal in busy):
            if waited > patience:  # a rank may wait for a collective that another never makes
                return
        elif has_ended or any(journal.stopped for journal in journals.values()):
            is_stuck = waited > _SECONDS_FOR_STRAGGLERS
            if all(not journal.stopped and (is_stuck or not journal.backwards) for journal in busy):
                return
        elif not steps:
            run.say_if_slow("step")


def _wait_for_other_ranks(folder: Folder, patience: float) -> None:
    """Waits for those that torchrun started under scans of their own."""
    deadline = time.monotonic() + patience
    while any(map(folder.is_held, journals_in(folder))) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


# Where torchrun starts a scan for each rank, a machine's first rank reports for them all.


def shared_folder() -> Path | None:
    """Returns a place in the folder that torchrun makes for one attempt, if torchrun started this process."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <attempt>/<local rank>/error.json
    is_one_of_many = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    return Path(error_file).parents[1] / "gradcheck-doctor" if error_file and is_one_of_many else None


def is_follower() -> bool:
    return shared_folder() is not None and os.environ.get("LOCAL_RANK") != "0"


def follow(program: Program, patience: float) -> None:
    """Runs this rank's script for the first rank's scan. Its failure is for that one to report."""
    shared = shared_folder()
    assert shared is not None
    folder = Folder(shared / FOLDER)
    allow_interrupts()
    while folder.read(COMMAND, "settings") is None:
        time.sleep(_POLL_SECONDS)
    with Running(program, folder, Task(OBSERVER, patience), owns_folder=False) as run:
        while not run.poll(_POLL_SECONDS) and folder.is_held(COMMAND) and not folder.has(COMMAND, "over"):
            pass
