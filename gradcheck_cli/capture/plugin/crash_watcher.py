"""A process that outlives pytest, so that a check that kills a run without xdist is still diagnosed."""

from __future__ import annotations

import faulthandler
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from gradcheck_cli.system.launching import start_python

_STOPS = (signal.SIGTERM, signal.SIGHUP)
_STOPPED = "stopped"


class CrashWatcher:
    """Starts that process, which waits for this one to end. A run that ends normally dismisses it first."""

    def __init__(self, root: Path) -> None:
        # A run that is told to stop has not crashed. This leaves a mark and does not delay the signal.
        self._mark = (root / _STOPPED).open("w")
        for number in _STOPS:
            faulthandler.register(number, self._mark, all_threads=False, chain=True)
        self._process = start_python(__name__, [root], stdin=subprocess.PIPE, start_new_session=False)

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()
        for number in _STOPS:
            faulthandler.unregister(number)
        self._mark.close()


def main() -> None:
    root = Path(sys.argv[1])
    signals = (signal.SIGINT, *_STOPS)
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    for number in signals:
        signal.signal(number, lambda *_: sys.exit())
    try:
        if (root / _STOPPED).stat().st_size == 0:
            _diagnose(root)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _diagnose(root: Path) -> None:
    from gradcheck_cli.capture.call_log import CallLog
    from gradcheck_cli.capture.diagnoses import Diagnoses
    from gradcheck_cli.report.terminal import op_section
    from gradcheck_cli.supervision.folder import Folder

    with closing(Diagnoses(root)) as diagnoses:
        for log in [CallLog(Folder(path)) for path in root.iterdir() if path.is_dir()]:
            if any(record.ending is None for record in log.records()):
                print("\ngradcheck-doctor: pytest died inside a gradient check. Diagnosing it.", flush=True)
                for result in diagnoses.of_fatal_calls(log):
                    print(op_section(result, ascii_only=True), flush=True)
