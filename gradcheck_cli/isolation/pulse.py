"""A few shared bytes in which a worker says what it is doing, so that a hang or a crash can be placed."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import get_args

from gradcheck_cli.isolation.messages import Stage

_STAGES: tuple[Stage, ...] = get_args(Stage)
_CODES = {stage: code for code, stage in enumerate(_STAGES)}
_SIZE = 16


class Pulse:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, the pulse is private to this process."""
        if path is None:
            memory = mmap.mmap(-1, _SIZE)
        else:
            with path.open("a+b") as file:
                # Real bytes, since a mapped hole in a file is a SIGBUS once the disk is full.
                file.write(bytes(max(0, _SIZE - file.tell())))
                file.flush()
                memory = mmap.mmap(file.fileno(), _SIZE)
        self._words = memoryview(memory).cast("Q")

    def enter(self, stage: Stage) -> None:
        self._words[0] += 1
        self._words[1] = _CODES[stage]

    @property
    def beats(self) -> int:
        return self._words[0]

    @property
    def stage(self) -> Stage:
        # A stray write in the worker can land here too.
        return _STAGES[self._words[1] % len(_STAGES)]
