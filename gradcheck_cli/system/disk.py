"""Tells a full disk from other failures, since it is no fault of the op's or the script's."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LEAST_FREE_BYTES = 2**16  # a file system refuses writes a little before it has no block left


class DiskFull(BaseException):
    """The temporary folder has no room. It is no Exception, so that nothing takes it for the op's error."""

    def __str__(self) -> str:
        return f"the temporary folder {tempfile.gettempdir()} is full"


ADVICE = "Free some space there, or set TMPDIR to a folder that has room."


def is_out_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def is_full(folder: Path, error_message: str = "") -> bool:
    """Whether the folder's disk is full, or was when another process failed with this message."""
    said_so = any(os.strerror(number) in error_message for number in _NO_ROOM)
    return said_so or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
