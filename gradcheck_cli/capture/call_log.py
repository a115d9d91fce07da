"""A folder in which a process writes down each call before making it, so that its death loses nothing."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from gradcheck_cli.capture.calls import CapturedCall, Ending, Key, Origin
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.supervision.folder import COMMAND, Folder


@dataclass(frozen=True)
class KernelDraft:
    """What a kernel test's own process found, and what is left for workers to check."""

    result: OpResult
    plan: OpPlan
    is_about_failure: bool  # the test failed when it compared this kernel's results
    kernel: str  # equal for the same kernels on the same device
    needs_probes: bool  # the memory, repeatability and contract checks
    needs_gradient: bool  # no plain version confirms it, so finite differences must
    in_place_counts: bool  # in a failing test, work in place counts only if it changed the other side's input


@dataclass(frozen=True)
class Record:
    """One call, with each way to get it back."""

    position: int
    call: CapturedCall
    ending: Ending | None = None  # None while the call runs, and for good if it kills the process
    snapshot: Path | None = None  # the socket of a fork that holds the call
    result: OpResult | None = None  # of a call that had to be diagnosed on the spot
    draft: KernelDraft | None = None  # for a kernel test, whose `call` is the kernel's side

    @property
    def can_be_diagnosed(self) -> bool:
        return bool(self.call.payload or self.snapshot or self.result or self.call.obstacle)


@dataclass(frozen=True)
class CallLog:
    """The records of one script or one test."""

    folder: Folder

    @classmethod
    def open(cls, path: Path, origin: Origin) -> CallLog:
        """Creates the log, and writes down whose calls it holds."""
        folder = Folder.create(path)
        folder.write(COMMAND, "origin", origin)
        return cls(folder)

    @classmethod
    def of_test(cls, root: Path, node_id: str) -> CallLog:
        return cls(Folder(root / _file_name(node_id)))

    @property
    def origin(self) -> Origin:
        origin: Origin = self.folder.read(COMMAND, "origin")
        return origin

    def path(self, key: Key, kind: str) -> Path:
        return self.folder.file(_owner(key), kind)

    def write(self, record: Record) -> None:
        self.folder.write(_owner(record.call.key), "record", record)

    def forget(self, key: Key) -> None:
        self.path(key, "record").unlink()

    def ending(self, key: Key) -> Ending | None:
        record = self.folder.read(_owner(key), "record")
        return record.ending if record else None

    def records(self) -> list[Record]:
        found = [self.folder.read(owner, "record") for owner in self.folder.owners("record")]
        return sorted(found, key=lambda record: record.position)


def _owner(key: Key) -> str:
    return f"{_file_name(key.site)}-{key.occurrence}"


def _file_name(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
