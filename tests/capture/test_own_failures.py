"""When gradcheck-doctor itself breaks, as on a torch that it does not know, nothing blames the user."""

import subprocess
import sys

import pytest
import torch

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import Script
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.live import describing
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.recorder import Recorder
from gradcheck_cli.supervision.program import Program
from tests.capture.helpers import finish, start

CHECK = """
import torch
def test_it():
    assert torch.autograd.gradcheck(torch.sin, torch.ones(1, dtype=torch.float64, requires_grad=True))
if __name__ == "__main__":
    test_it()
"""
BREAK_IMPORT = """
import sys
class Broken:
    def find_spec(self, name, *_):
        if name == "gradcheck_cli.capture.live.hook":
            raise AttributeError("torch has moved it")
sys.meta_path.insert(0, Broken())
"""


@pytest.fixture
def unloadable(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(CHECK)
    (tmp_path / "sitecustomize.py").write_text(BREAK_IMPORT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return tmp_path


def test_watch_owns_a_failure_to_load(unloadable):
    done = finish(start(unloadable, "gradcheck-doctor", "watch", "test_it.py"))
    assert (done.returncode, done.stdout) == (3, "")
    assert "gradcheck-doctor itself failed" in done.stderr and "torch has moved it" in done.stderr


def test_the_plugin_owns_a_failure_to_load(unloadable):
    done = finish(start(unloadable, "pytest", "--assert=plain", "--gradcheck-doctor"))
    assert done.returncode == 3 and "gradcheck-doctor itself failed to load" in done.stdout + done.stderr


def test_the_api_owns_a_failure_to_load(unloadable):
    command = [sys.executable, "-c", "from gradcheck_cli import assert_gradients"]
    last = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last == "ImportError: gradcheck-doctor itself failed to load: torch has moved it"


def test_a_failure_to_record_never_reaches_the_users_code(tmp_path, monkeypatch):
    monkeypatch.setattr(describing, "Reach", None)
    script, diagnoses = Script(Program("check.py")), Diagnoses(tmp_path)
    recorder = Recorder(CallLog.open(tmp_path, script), diagnoses, keeps_passing=True)
    call = LiveCall.bind("gradcheck", (torch.sin, torch.ones(1).double().requires_grad_()), {})
    record = recorder.keep(recorder.end(recorder.begin(call, recorder.next_key()), None), call)
    result = diagnoses.of(script, record)
    assert result.verdict == "inconclusive"
    assert result.findings[0].summary.startswith("gradcheck-doctor itself failed to record this call")


def test_watch_owns_a_failure_of_its_own_in_the_middle_of_a_script(tmp_path):
    breaks = "import torch, gradcheck_cli.capture.live.recorder as ours\nours.save_generators = None\n"
    (tmp_path / "check.py").write_text(breaks + CHECK)
    done = finish(start(tmp_path, "gradcheck-doctor", "watch", "check.py"))
    assert (done.returncode, done.stdout) == (3, "") and "gradcheck-doctor itself failed" in done.stderr
