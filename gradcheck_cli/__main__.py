"""The program's entry. Workers need torch, so its import starts before the command line has loaded."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress

from gradcheck_cli.commands.interrupts import FORKING_COMMANDS, Interrupts, stop_signals
from gradcheck_cli.isolation.signals import defer_interrupts

_READ_SPECS = ("run", "demo")
_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    for number in stop_signals():  # once only the exit is left, a signal must not change its code
        atexit.register(signal.signal, number, signal.SIG_IGN)
    try:
        with Interrupts():
            _run(sys.argv[1] if sys.argv[1:] else "")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _run(command: str) -> None:
    starts_workers = command in FORKING_COMMANDS and hasattr(os, "fork")
    if starts_workers:
        defer_interrupts()
    from gradcheck_cli.system.launching import without_hiding_torch

    sys.path[:] = without_hiding_torch(sys.path)
    with ExitStack() as stack:
        fork_server = None
        if starts_workers and command in _READ_SPECS and {"-h", "--help"}.isdisjoint(sys.argv):
            from gradcheck_cli.isolation.fork_server import ForkServer

            with suppress(OSError):  # the command then tries again, and reports it
                fork_server = stack.enter_context(closing(ForkServer()))
        from gradcheck_cli import cli

        cli.main(fork_server)


if __name__ == "__main__":
    main()
