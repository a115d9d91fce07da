import re
import signal

from gradcheck_cli.report import json_format
from gradcheck_cli.results.model import label
from tests.capture.helpers import finish, start, transcript
from tests.processes import processes_in, wait_until


def outcomes(stdout):
    found = re.findall(r"::test_(\w+)\S* (PASSED|FAILED)", stdout)
    return dict(found) | {
        name: word for word, name in re.findall(r"\] (PASSED|FAILED) \S+::test_(\w+)", stdout)
    }


def verdicts(stdout):
    return dict(re.findall(r"^\S+::test_(\w+)\S*  \S+: (\S+) \([\d.]+ s\)$", stdout, re.MULTILINE))


def untimed(line):
    return re.sub(r"\([\d.]+ s\)$", "(time)", line)


def test_the_flag_alone_changes_no_outcome(project):
    command, lines = transcript("pytest")
    selection = ["-v", "test_cube.py", "suite.py", "-k", "not segfault and not unpicklable"]
    done = finish(start(project, *command, *selection))
    assert outcomes(done.stdout) == {
        "cube": "FAILED",
        "harmless": "FAILED",
        "hidden_overrun": "PASSED",
        "meant_to_fail": "PASSED",
    }
    assert verdicts(done.stdout) == {"cube": "wrong-gradient/value", "harmless": "precision/roundoff"}
    assert set(map(untimed, lines)) <= set(map(untimed, done.stdout.splitlines()))
    assert "Reproduce   pytest --gradcheck-doctor test_cube.py::test_cube" in done.stdout


def test_both_options_under_xdist(project, tmp_path):
    options = ["--gradcheck-doctor-all", "--gradcheck-doctor-allow-harmless", "--max-worker-restart=0"]
    options.append(f"--gradcheck-doctor-json={tmp_path / 'report.json'}")
    done = finish(start(project, "pytest", "-v", "-n1", *options, "suite.py", "-k", "not meant"))
    saved = json_format.read(tmp_path / "report.json").run.ops
    assert [label(op) for op in saved] == list(verdicts(done.stdout).values())
    assert outcomes(done.stdout) == {
        "harmless": "PASSED",
        "hidden_overrun": "FAILED",
        "unpicklable": "FAILED",
        "segfault": "FAILED",
    }
    assert verdicts(done.stdout) == {
        "harmless": "precision/roundoff",
        "hidden_overrun": "memory/out-of-bounds",
        "unpicklable": "wrong-gradient/value",
        "segfault": "memory/crash",
    }


def test_a_check_that_kills_pytest_is_diagnosed(project):
    done = finish(start(project, "pytest", "--gradcheck-doctor", "suite.py::test_segfault"))
    assert done.returncode == -signal.SIGSEGV
    assert "memory/crash" in done.stdout


def test_a_run_that_is_told_to_stop_is_not_diagnosed(tmp_path):
    (tmp_path / "test_slow.py").write_text(
        "import time, torch\n"
        "def test_slow():\n"
        "    x = torch.ones(1, requires_grad=True)\n"
        "    torch.autograd.gradcheck(lambda x: open('ready', 'w') and time.sleep(600), x)\n"
    )
    process = start(tmp_path, "pytest", "--gradcheck-doctor")
    wait_until((tmp_path / "ready").exists)
    process.terminate()
    done = finish(process)
    assert done.returncode == -signal.SIGTERM and "Diagnosing" not in done.stdout
    wait_until(lambda: not processes_in(tmp_path))


def test_no_torch_without_the_flag(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'gradcheck_cli.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'gradcheck_cli.capture'} & sys.modules.keys()\n"
    )
    done = finish(start(tmp_path, "pytest"))
    assert done.returncode == 0, done.stdout
