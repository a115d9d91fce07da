"""A signal at the very start, and a terminal that hangs up, end a command as cleanly as a late Ctrl-C."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradcheck_cli.commands.interrupts import Interrupts
from gradcheck_cli.isolation import signals
from tests.processes import processes_in, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="finds processes in /proc")

# The signal arrives as the named module is imported.
SIGNALLED = """
import signal, sys
module, number = sys.argv.pop(1), int(sys.argv.pop(1))
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.addaudithook(lambda event, what: event == "import" and what[0] == module and signal.raise_signal(number))
from gradcheck_cli.__main__ import main
main()
"""
# Opening the terminal makes it this session's own, so that its closing sends SIGHUP.
IN_TERMINAL = f"import os; os.close(os.open(os.ttyname(1), os.O_RDWR))\n{SIGNALLED}"
STUCK = "import time\nopen('stuck', 'w').close()\ntime.sleep(600)\n"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    (tmp_path / "spec.yaml").write_text("ops: [{name: a, target: 'stuck.py:op', inputs: [{shape: [2]}]}]")
    (tmp_path / "temporary").mkdir()
    started = []

    def start(program, module, number, command, **streams):
        name, *rest = command.split()
        words = [sys.executable, "-c", program, module, str(int(number)), name, "--json=out.json", *rest]
        variables = os.environ | {"TMPDIR": str(tmp_path / "temporary"), "TERM": "xterm"}
        started.append(
            subprocess.Popen(words, cwd=tmp_path, env=variables, start_new_session=True, **streams)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


def assert_ended_cleanly(process, folder):
    assert process.wait(120) == json.loads((folder / "out.json").read_text())["exit_code"] == 130
    wait_until(lambda: not processes_in(folder))
    assert not list((folder / "temporary").glob("gradcheck-doctor-*"))


@pytest.mark.parametrize(
    ("command", "module", "number"),
    [
        ("run spec.yaml", "gradcheck_cli.system.launching", signal.SIGTERM),
        ("run spec.yaml", "gradcheck_cli.spec.schema", signal.SIGINT),
        ("demo", "typer", signal.SIGHUP),
        ("watch stuck.py", "gradcheck_cli.capture.watch.command", signal.SIGTERM),
    ],
)
def test_a_signal_during_the_start_still_gets_a_report(start, tmp_path, command, module, number):
    process = start(SIGNALLED, module, number, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    printed = process.communicate(timeout=120)[0].decode()
    assert "interrupted" in printed and "Traceback" not in printed
    assert_ended_cleanly(process, tmp_path)


def test_a_terminal_that_closes_loses_no_report(start, tmp_path):
    ours, theirs = pty.openpty()
    process = start(IN_TERMINAL, "", 0, "run spec.yaml", stdout=theirs, stderr=theirs)
    os.close(theirs)
    while not (tmp_path / "stuck").exists():
        os.read(ours, 2**16)  # the live display keeps writing
    os.close(ours)
    assert_ended_cleanly(process, tmp_path)


def test_under_nohup_a_hangup_ends_nothing():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interrupts():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_a_start_that_is_stuck_can_still_be_interrupted(monkeypatch):
    handlers = {}
    with Interrupts(), monkeypatch.context() as patch:
        patch.setattr(signal, "signal", handlers.__setitem__)
        patch.setattr(signal, "alarm", lambda seconds: None)
        signals.defer_interrupts()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            handlers[signal.SIGALRM]()
