import io
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

from gradcheck_cli.report.progress import ProgressDisplay
from tests.report.samples import result


def test_a_log_gets_plain_lines_that_count_up_across_threads():
    def check(name):
        progress.stage(name, "trials")
        progress.finished(result(name=name))

    log = io.StringIO()
    with (
        ProgressDisplay(Console(file=log, force_terminal=False), 20) as progress,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(check, [f"\x1b[red]{index}" for index in range(20)]))
    finished = [line.split()[0] for line in log.getvalue().splitlines() if ": pass" in line]
    assert finished == [f"[{done}/20]" for done in range(1, 21)]
    assert "\x1b" not in log.getvalue()


def test_a_terminal_shows_what_each_op_is_doing():
    screen = io.StringIO()
    with ProgressDisplay(
        Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}), 1
    ) as progress:
        progress.stage("[/warp]", "memory probes")
    assert "[/warp]: memory probes" in screen.getvalue()


def test_a_terminal_shows_a_verdict_while_its_fix_runs():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, color_system=None, _environ={"TERM": "xterm"})
    with ProgressDisplay(console, 1) as progress:
        progress.judged(result("precision/roundoff", name="warp"))
        progress.stage("warp", "running the fix")
    assert "warp: precision/roundoff, running the fix" in screen.getvalue()


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("name", ["a ##[error]b", "::error::b", "a\n::error::b"])
def test_a_name_is_no_workflow_command(name, terminal):
    log = io.StringIO()
    console = Console(file=log, force_terminal=terminal, color_system=None, _environ={"TERM": "xterm"})
    with ProgressDisplay(console, 1) as progress:
        progress.stage(name, name)
        progress.judged(result("precision/kink", name))
    progress.finished(result(name=name))
    assert "error" in log.getvalue() and not re.search(r"(?m)##\[|^\s*::", log.getvalue())
