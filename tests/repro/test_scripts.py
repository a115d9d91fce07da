"""Saves scripts from a real run, and runs them where gradcheck_cli cannot be imported."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gradcheck_cli.repro.folder import file_name

HERE = Path(__file__).parent
AWKWARD = 'it\'s """ {script}\nraise SystemExit(7) # coding: rot13 \\ é\x1b'
MOST_LINES = 50  # of code, in a script that needs only plain calls
MOST_GUARDED_LINES = 70
# Each op of ops.py, with its script's exit code and words. With FIXED set, the op is right.
OWN = {
    "overrun": (-signal.SIGSEGV, "in overrun"),
    "unwritten": (1, "when unwritten memory holds nan"),
    "underrun": (-signal.SIGSEGV, "in underrun"),
    "unwritten_array": (1, "when unwritten memory holds nan"),
    "aborting": (-signal.SIGABRT, "in aborting"),
    "at_zero": (1, "the slope is"),
    "sharp_halved": (1, "the slope is"),
    "unconjugated": (1, "the slope is"),
    "Scaled": (1, "the slope is"),
    "ReadsItsLayer": (1, "the slope is"),
    "cut_backward": (1, "backward gives 0,"),
    "dropped": (1, "backward gives 1, and the slope is 1.25"),
    "steep_root": (1, "the gradient of x is nan"),
    "odd_tail": (1, "and the reference's is"),
    "rectified": (1, "multiplied by -1"),
    "dense_cotangent": (1, "when grad_output is transposed"),
    "dense_input": (1, "when x is transposed"),
    "Unmaterialized": (1, "TypeError"),
    "overwriting": (1, "changed its input"),
    "cached": (1, "after one on other inputs"),
    "noisy": (1, "in call 2 on the same inputs"),
    "hanging": (1, "Timeout"),
    "raising": (1, "ValueError: it's"),
}
GUARDED = ("overrun", "underrun", "unwritten_array")
LONGER = ("ReadsItsLayer", "cut_backward", "cached")
KEYS = {
    "ReadsItsLayer": {"inputs": None, "factory": f"{HERE}/ops.py:with_weight"},
    "hanging": {"timeout": 0.3},
    "at_zero": {"inputs": {"x": {"shape": [2, 3], "init": "zeros"}}},
    "steep_root": {"inputs": {"x": {"values": [0.0, 1.0]}}},
    "sharp_halved": {"dtypes": ["float16"]},
    "unconjugated": {"dtypes": ["complex128"]},
    "cut_backward": {"checks": ["gradgradcheck"]},
    "odd_tail": {
        "inputs": {"x": {"shape": [2, 16]}},
        "reference": f"{HERE}/ops.py:square_plain",
        "checks": ["reference"],
        "dtypes": ["bfloat16"],
        "case": "size:16=15",
    },
    "raising": {"name": AWKWARD, "kwargs": {"message": {"literal": AWKWARD}}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("my répro")
    usual = {"inputs": {"x": {"shape": [2, 3]}}}
    ops = [{"name": name, "target": f"{HERE}/ops.py:{name}", **usual, **KEYS.get(name, {})} for name in OWN]
    right = {"name": "right", "target": "torch.sin", "inputs": [{"shape": [1]}]}
    (root / "spec.yaml").write_text(yaml.safe_dump({"defaults": {"device": "cpu"}, "ops": [*ops, right]}))
    flags = ["--repeats=1", "--jobs=1", "--save-repro", "new/folder"]
    command = [sys.executable, "-m", "gradcheck_cli", "run", "spec.yaml", *flags]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return root / "new" / "folder"


def script_of(name):
    return file_name(AWKWARD if name == "raising" else name)


@pytest.fixture(scope="module")
def endings(folder):
    """By script: its exit code and output, and the same once the op is fixed."""
    arguments = [*folder.glob("*.py"), "FIXED=1", *folder.glob("*.py")]
    printed = subprocess.check_output([sys.executable, HERE / "launcher.py", *arguments], cwd="/")
    return {Path(script).name: runs for script, runs in json.loads(printed).items()}


def test_each_op_with_a_finding_gets_one_script_and_an_explored_case_its_inputs(folder):
    assert {path.name for path in folder.iterdir()} == {*map(script_of, OWN), "repro_odd_tail.pt"}


@pytest.mark.parametrize("name", [name for name in OWN if name not in LONGER])
def test_a_script_of_plain_calls_is_short(folder, name):
    lines = (folder / script_of(name)).read_text().splitlines()
    most = MOST_GUARDED_LINES if name in GUARDED else MOST_LINES
    assert sum(bool(line) and not line.startswith("#") for line in lines) <= most


@pytest.mark.parametrize("name", OWN)
def test_a_script_shows_the_finding(endings, name):
    code, output = endings[script_of(name)][0]
    assert code == OWN[name][0] and OWN[name][1] in output, output


@pytest.mark.parametrize("name", OWN)
def test_a_script_passes_once_the_op_is_fixed(endings, name):
    code, output = endings[script_of(name)][1]
    assert (code, output.splitlines()[-1]) == (0, "Not reproduced.")


def test_awkward_text_reaches_the_op_unchanged(endings):
    assert AWKWARD in endings[script_of("raising")][0][1]
