"""Holds back an interrupt that comes before a command could clean up and report."""

from __future__ import annotations

import signal
import threading

_LONGEST_WAIT = 10  # seconds; a start that is stuck, as on a spec from a silent pipe, must still end

_is_starting = False
_pending: int | None = None


def defer_interrupts() -> None:
    global _is_starting
    _is_starting = True


def defers(number: int) -> bool:
    """Whether this signal must wait. If so, `allow_interrupts` raises it again."""
    global _pending
    if _is_starting and _pending is None:
        _pending = number
        signal.signal(signal.SIGALRM, lambda *_: allow_interrupts())
        signal.alarm(_LONGEST_WAIT)
    return _is_starting


def allow_interrupts() -> None:
    """Call it where the work begins. It raises what the signal's handler raises, if one has come."""
    global _is_starting, _pending
    if threading.current_thread() is not threading.main_thread():
        return
    _is_starting = False
    number, _pending = _pending, None
    if number is not None:
        signal.alarm(0)
        signal.raise_signal(number)
