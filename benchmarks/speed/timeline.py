"""Appends each request to a worker to the file that $TIMELINE names, if it is set.

Import it, give it to pytest with -p, or run it in place of the gradcheck_cli module.
"""

import os
import time

from gradcheck_cli.isolation.process import WorkerProcess

_REPLY_LENGTH = 150
_started, _ask = time.perf_counter(), WorkerProcess.ask


def _timed_ask(worker, request, *arguments):
    asked = time.perf_counter()
    reply = _ask(worker, request, *arguments)
    point = getattr(request, "point", None)
    where = f"{point.dtype} seed {point.seed}" if point else ""
    with open(os.environ["TIMELINE"], "a") as file:  # noqa: PTH123
        times = f"{asked - _started:7.2f} +{time.perf_counter() - asked:.3f}"
        print(times, worker.pid, type(request).__name__, where, repr(reply)[:_REPLY_LENGTH], file=file)
    return reply


if "TIMELINE" in os.environ:
    WorkerProcess.ask = _timed_ask

if __name__ == "__main__":
    from gradcheck_cli.__main__ import main

    main()
