"""Answers one request in a process of its own, which is how compute-sanitizer wants its target."""

from __future__ import annotations

import math
import pickle
import signal
import sys
from pathlib import Path

from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.workers.worker import answer


def main() -> None:
    assignment, request, seconds = pickle.loads(Path(sys.argv[1]).read_bytes())
    signal.alarm(math.ceil(seconds))  # the only limit on a call that hangs
    answer(WorkerState(assignment), request)
