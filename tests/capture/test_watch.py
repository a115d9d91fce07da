import json
import shutil
import signal
from contextlib import ExitStack
from importlib import metadata

import pytest
from typer.testing import CliRunner

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import Script
from gradcheck_cli.capture.watch.runs import run_to_the_end
from gradcheck_cli.cli import app
from gradcheck_cli.supervision.program import Program
from tests.capture.helpers import finish, start, transcript
from tests.processes import processes_in, wait_until

SCRIPT = "my scrïpt.py"


@pytest.fixture(scope="module")
def watched(project):
    shutil.copy(project / "script.py", project / SCRIPT)
    return finish(
        start(
            project,
            "gradcheck-doctor",
            "watch",
            "--keep-going",
            "--jobs=1",
            "--json",
            "-",
            SCRIPT,
            "--json",
            "two words",
        )
    )


@pytest.fixture(scope="module")
def ops(watched, project):
    """By the comment on the line of the call."""
    lines = (project / "script.py").read_text(encoding="utf-8").splitlines()
    results = json.loads(watched.stdout)["ops"]
    assert all(op["declared_at"] for op in results), watched.stderr
    return {lines[int(op["declared_at"].rpartition(":")[2]) - 1].partition("# ")[2]: op for op in results}


def test_every_call_is_diagnosed_whatever_came_before(ops):
    assert [(name, op["verdict"], op["cause"]) for name, op in ops.items()] == [
        ("segfault", "memory", "crash"),
        ("wrong", "wrong-gradient", "value"),
        ("second order", "pass", None),
        ("jvp", "wrong-gradient", "value"),
        ("extension", "memory", "out-of-bounds"),
        ("unpicklable", "wrong-gradient", "value"),
        ("nested", "wrong-gradient", "value"),
        ("handle", "precision", "roundoff"),
        ("loop", "pass", None),
        ("unittest", "precision", "roundoff"),
    ]


def test_stdout_holds_the_json_alone(watched):
    assert watched.returncode == json.loads(watched.stdout)["exit_code"] == 1
    assert "from print" in watched.stderr and "from the descriptor" in watched.stderr


def test_the_report_says_what_was_done(ops):
    notes = {name: " ".join(op["notes"]) for name, op in ops.items()}
    assert all("Only these inputs were checked" in note for note in notes.values())
    forked = [name for name, note in notes.items() if "forks of your own process" in note]
    assert forked == ["unpicklable", "handle"]
    assert "40 such calls" in notes["loop"]
    assert ops["second order"]["unchecked"][-1]["what"] == "the option grad_outputs"
    assert ops["jvp"]["findings"][0]["mode"] == "forward"
    assert ops["unpicklable"]["findings"][0]["input"] in ("weight", "bias")
    assert ops["wrong"]["reproduce"].endswith(
        f"--only '{SCRIPT}:21' --keep-going '{SCRIPT}'  # and the script's own arguments"
    )


def test_the_manuals_example(project):
    command, lines = transcript("gradcheck-doctor")
    done = finish(start(project, *command))
    assert done.returncode == 1
    assert set(lines) <= set(done.stdout.splitlines())
    # A command stays on one line, so that it can be pasted.
    assert max(len(line) for line in done.stdout.splitlines() if "Reproduce" not in line) <= 80


def test_the_command_to_reproduce_keeps_its_flags(project):
    flags = ["--only", "check_cube.py:20", "--seed", "7", "--max-error", "0.6"]
    done = finish(start(project, "gradcheck-doctor", "watch", "--json", "-", *flags, "check_cube.py"))
    (op,) = json.loads(done.stdout)["ops"]
    assert op["reproduce"].split() == ["gradcheck-doctor", "watch", *flags, "check_cube.py"]
    assert (op["verdict"], done.returncode) == ("precision", 0)  # its error is within --max-error


def test_a_script_with_no_check_settles_nothing(tmp_path):
    (tmp_path / "idle.py").write_text("import sys\nsys.exit(0)\n")
    done = finish(start(tmp_path, "gradcheck-doctor", "watch", "idle.py"))
    assert done.returncode == 3
    assert "called neither gradcheck nor gradgradcheck" in done.stdout


def test_a_script_that_expects_a_failure_reaches_its_end(project, tmp_path, monkeypatch):
    (project / "negative.py").write_text(
        "import sample_ops as ops\n"
        "from torch.testing._internal.common_utils import gradcheck\n"
        "assert not gradcheck(ops.doubled_gradient, ops.point(), raise_exception=False)\n"
        "assert gradcheck(lambda x: x * x, ops.point())\n"
        "raise KeyError('its own')\n"
    )
    monkeypatch.chdir(project)
    log = CallLog.open(tmp_path, Script(Program("negative.py")))
    with ExitStack() as runs:
        assert run_to_the_end(log, log.origin, runs).failure == "KeyError: 'its own'"
    first, second = log.records()
    assert (first.ending.outcome, second.ending.outcome) == ("mismatch", "pass")
    assert first.call.key.site.endswith("negative.py:3")
    assert first.call.extras == ("check_batched_grad", "fast_mode")


def test_a_signal_leaves_no_process(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import subprocess\nchild = subprocess.Popen(['sleep', '600'])\nopen('ready', 'w')\nchild.wait()\n"
    )
    process = start(tmp_path, "gradcheck-doctor", "watch", "--json", "-", "slow.py")
    wait_until((tmp_path / "ready").exists)
    process.send_signal(signal.SIGTERM)
    done = finish(process)
    report = json.loads(done.stdout)
    assert done.returncode == report["exit_code"] == 130
    assert report["environment"]["torch"] == metadata.version("torch")
    wait_until(lambda: not processes_in(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.py"], "cannot read missing.py"), (["--timeout", "0", __file__], "--timeout")],
)
def test_a_bad_command_line_runs_nothing(arguments, message):
    result = CliRunner().invoke(app, ["watch", *arguments])
    assert result.exit_code == 2 and message in result.stderr
