"""Ctrl-C, SIGTERM and a terminal's hangup stop the work, but not the report of it."""

from __future__ import annotations

import math
import os
import signal
import time

from gradcheck_cli.isolation.signals import defers

FORKING_COMMANDS = ("run", "demo", "watch", "scan")
# Long enough to stop workers and write reports; after it, a stuck program can be interrupted again.
_GRACE_SECONDS = 20.0
_OUTPUTS = (1, 2)


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that end a command. Windows has no SIGHUP, and under `nohup` it ends nothing."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


class Interrupts:
    """While entered, each signal raises KeyboardInterrupt, and those that follow it closely are dropped.

    One that is entered inside another shares its state.
    """

    _held_until: float
    _terminals: list[int]

    def __enter__(self) -> Interrupts:
        outer = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
        if isinstance(outer, Interrupts):
            self._previous = {}
            return outer
        self._held_until = -math.inf
        self._terminals = list(filter(os.isatty, _OUTPUTS))
        self._previous = {number: signal.signal(number, self._handle) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self._held_until = time.monotonic() + _GRACE_SECONDS

    def _handle(self, number: int, _: object) -> None:
        for descriptor in self._terminals:
            if not os.isatty(descriptor):  # it has hung up, and each write to it would raise
                with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), descriptor)
        if not defers(number) and time.monotonic() >= self._held_until:
            self.hold()
            raise KeyboardInterrupt
