"""A system without fork, and a folder that is named like torch."""

import json
import os
import subprocess
import sys

import pytest

from gradcheck_cli.ops.importing import make_importable
from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report
from gradcheck_cli.system.launching import without_hiding_torch
from tests.report.samples import result, run_of

# Takes away what Python lacks on Windows, and runs each command.
ON_WINDOWS = """
import json, os, signal, subprocess, sys
for name in ("fork", "killpg", "setpgid", "sched_getaffinity", "getuid", "WNOHANG"):
    vars(os).pop(name, None)
for name in ("SIGHUP", "SIGKILL", "SIGQUIT", "SIGUSR1", "SIGALRM", "SIGCHLD", "SIGPIPE", "SIGBUS", "alarm"):
    delattr(signal, name)
import filelock  # which chooses by the platform's name
sys.modules.update(resource=None, fcntl=None)
from gradcheck_cli.__main__ import main

codes = []
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as stop:
        codes.append(stop.code)
print(json.dumps(codes))
"""
FAULTY = "def op(x):\n    raise ValueError('no')\n"


def test_without_fork_ops_are_refused_and_the_other_commands_work(tmp_path):
    (tmp_path / "ci.log").write_text(
        "RuntimeError: Jacobian mismatch for output 0 with respect to input 0,\n"
    )
    (tmp_path / "saved.json").write_text(json_format.render(Report(run_of(result()))))
    (tmp_path / "op.py").write_text(FAULTY)
    refused = ["run spec.yaml", "demo", "watch op.py"]
    working = [
        "explain ci.log",
        "explain --json out.json ci.log",
        "report saved.json",
        "init op.py:op",
        "kernels",
    ]
    command = [sys.executable, "-c", ON_WINDOWS, json.dumps(refused + working)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Traceback" not in run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == [2] * len(refused) + [0] * len(working)
    assert run.stderr.count("use WSL") == len(refused)


def test_without_fork_the_python_api_says_so(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ImportError, match="use WSL"):
        from gradcheck_cli import diagnose  # noqa: F401


def make_package(folder, *files):
    (folder / "torch").mkdir(parents=True)
    for name in ("__init__.py", *files):
        (folder / "torch" / name).touch()
    return str(folder)


def test_only_a_package_that_is_not_torch_moves_down_the_path(tmp_path, monkeypatch):
    other, built = make_package(tmp_path / "other"), make_package(tmp_path / "built", "_C.abi3.so")
    assert without_hiding_torch([other, "absent", built]) == ["absent", built, other]
    monkeypatch.setattr(sys, "path", ["installed"])
    make_importable([tmp_path / "other", tmp_path])
    assert sys.path == [str(tmp_path), "installed", other]


def test_a_package_named_torch_beside_the_spec_is_the_users_own(tmp_path):
    make_package(tmp_path)
    (tmp_path / "torch/parts.py").write_text("import torch\nsine = torch.sin\n")
    (tmp_path / "torch/ops.py").write_text("from .parts import sine\n")
    (tmp_path / "torch/faulty.py").write_text(FAULTY)
    targets = ["torch/ops.py:sine", "torch.nn.functional:gelu", "torch/faulty.py:op"]
    ops = [{"name": f"op{index}", "target": target} for index, target in enumerate(targets)]
    defaults = {"device": "cpu", "repeats": 1, "inputs": [{"shape": [2]}]}
    (tmp_path / "spec.yaml").write_text(json.dumps({"defaults": defaults, "ops": ops}))
    command = [sys.executable, "-m", "gradcheck_cli", "run", "spec.yaml", "--json=-"]
    report = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE).stdout)
    assert [op["verdict"] for op in report["ops"]] == ["pass", "pass", "error"]
    assert report["ops"][2]["findings"][0]["location"].endswith("torch/faulty.py:2")
