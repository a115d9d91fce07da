"""Gets at a worker's native stack: at any time, and when it dies."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from gradcheck_cli.build import BuildError
from gradcheck_cli.build.host import build_library
from gradcheck_cli.native.faults import NativeFrame

_FAULT_HANDLER = Path(__file__).with_name("fault_handler.c")
_MOST_FRAMES = 256  # the probe's own and the dispatcher's take under a hundred
_libc = ctypes.CDLL(None)


class _DlInfo(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_size_t),
        ("symbol", ctypes.c_char_p),
        ("start", ctypes.c_size_t),
    )


def native_stack() -> Iterator[NativeFrame]:
    """Returns the frames, innermost first. There are none with a C library that cannot list them."""
    if not (hasattr(_libc, "backtrace") and hasattr(_libc, "dladdr")):
        return iter(())
    addresses = (ctypes.c_size_t * _MOST_FRAMES)()
    count = _libc.backtrace(addresses, _MOST_FRAMES)
    # A return address lies just past its call, and so perhaps on the next line.
    return filter(None, (_frame_at(address - 1) for address in addresses[:count]))


@functools.cache
def _frame_at(address: int) -> NativeFrame | None:
    found = _DlInfo()
    if not _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(found)) or not found.library:
        return None
    symbol = os.fsdecode(found.symbol) if found.symbol else None
    return NativeFrame(os.fsdecode(found.library), address - found.base, symbol)


def install_fault_handler(device_type: str) -> None:
    """Has native code describe a fatal signal. Without a compiler, the tensor is found by elimination."""
    if device_type == "cpu":
        with contextlib.suppress(BuildError, OSError):
            ctypes.CDLL(str(build_library(_FAULT_HANDLER, ["-ldl"]))).report_faults()
