"""Has Linux refuse writes outside a few folders, to native code and child programs too."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

# From linux/landlock.h and linux/prctl.h. The calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_BY_VERSION = {2: 1 << 13, 3: 1 << 14}  # moving between folders; truncating


def _call(number: int, *arguments: bytes | int | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    return int(ctypes.CDLL(None).syscall(*words))


def version() -> int:
    """Returns 0 where the system has no Landlock, as before Linux 5.13."""
    return max(0, _call(_CREATE_RULESET, None, 0, _ASK_VERSION)) if sys.platform == "linux" else 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Holds for this thread and all that it starts, and cannot be undone."""
    if not (known := version()):
        return
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | sum(bit for since, bit in _BY_VERSION.items() if known >= since)
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in folders:
        with suppress(OSError):
            opened = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
            os.close(opened)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
