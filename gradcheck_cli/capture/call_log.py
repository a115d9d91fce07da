"""A folder in which a process writes down each call before making it, so that its death loses nothing."""

from __future__ import annotations

import hashlib
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradcheck_cli.capture.calls import CapturedCall, Ending, Key, Origin


@dataclass(frozen=True)
class Record:
    position: int
    call: CapturedCall
    ending: Ending | None = None  # None while the call runs, and for good if it kills the process


@dataclass(frozen=True)
class CallLog:
    folder: Path

    @classmethod
    def open(cls, folder: Path, origin: Origin) -> CallLog:
        folder.mkdir(parents=True, exist_ok=True)
        _save(folder / "origin", origin)
        return cls(folder)

    @classmethod
    def of_test(cls, root: Path, node_id: str) -> CallLog:
        return cls(root / _file_name(node_id))

    @property
    def origin(self) -> Origin:
        origin: Origin = pickle.loads((self.folder / "origin").read_bytes())
        return origin

    def path(self, key: Key, kind: str) -> Path:
        return self.folder / f"{_file_name(key.site)}-{key.occurrence}.{kind}"

    def write(self, record: Record) -> None:
        _save(self.path(record.call.key, "record"), record)

    def forget(self, key: Key) -> None:
        self.path(key, "record").unlink()

    def ending(self, key: Key) -> Ending | None:
        path = self.path(key, "record")
        return pickle.loads(path.read_bytes()).ending if path.exists() else None

    def records(self) -> list[Record]:
        found = [pickle.loads(path.read_bytes()) for path in self.folder.glob("*.record")]
        return sorted(found, key=lambda record: record.position)


def _file_name(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _save(path: Path, value: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)
