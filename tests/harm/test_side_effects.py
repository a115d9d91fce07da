"""The user's code has its side effects once, and is told the truth."""

import subprocess
import sys
import tempfile
import textwrap

import pytest

from gradcheck_cli.capture.watch import later_checks
from gradcheck_cli.isolation import landlock
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.results.model import Finding, OpResult
from gradcheck_cli.supervision.program import Program
from gradcheck_cli.supervision.secrets import without_secrets
from gradcheck_cli.supervision.writes import files_written

MODEL = """
    import logging, os, torch
    if os.path.exists("train.log"):
        os.replace("train.log", "earlier.log")
    logging.basicConfig(filename="train.log", filemode="w", level=logging.INFO, format="%(message)s")
    logging.info("imported")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad
"""


def test_a_scan_imports_a_module_again_without_its_writes_and_hides_the_arguments(project):
    project.write("model.py", MODEL)
    project.write("train.log", "yesterday")
    project.write(
        "train.py",
        """
        import logging, sys, torch, model
        model.Square.apply(torch.ones(3, requires_grad=True)).sum().backward()
        logging.info("step 1")
        raise PermissionError(f"the hub refused {sys.argv[2]}")
        """,
    )
    reports = ["report.json", "report.markdown", "report.junit", "report.html"]
    flags = [f"--{name.partition('.')[2]}={name}" for name in reports]
    done = project.run("scan", *flags, "train.py", "--token", "s3cret")
    assert [op["verdict"] for op in project.ops()] == ["pass", "error"]
    assert "memory" in project.ops()[0]["checked"]
    assert (project.read("train.log"), project.read("earlier.log")) == ("imported\nstep 1\n", "yesterday")
    assert not any("s3cret" in text for text in (done.stdout, *map(project.read, reports)))
    assert project.ops()[1]["reproduce"] == "gradcheck-doctor scan train.py  # and the script's own arguments"


def test_the_workers_of_a_spec_change_each_file_once(project):
    project.write("model.py", MODEL)
    project.write("train.log", "yesterday")
    project.write(
        "spec.yaml", "ops: [{name: a, target: 'model.py:Square', repeats: 1, inputs: [{shape: [2]}]}]"
    )
    assert project.run("run", "--device=cpu", "spec.yaml").returncode == 0
    assert (project.read("train.log"), project.read("earlier.log")) == ("imported\n", "yesterday")


def test_a_fixture_is_set_up_once_for_an_op_that_does_not_pickle(project):
    project.write("config", "mine")
    project.write(
        "test_it.py",
        """
        import concurrent.futures, os, pathlib, threading, pytest, torch

        @pytest.fixture
        def config():
            os.replace("config", "config.bak")
            pathlib.Path("config").write_text("for the test")
            yield
            os.replace("config.bak", "config")

        def test_op(config):
            torch.set_num_threads(2)
            torch.ones(2**20).sin()
            lock, log = threading.Lock(), open("calls", "w", 1)
            def op(x):
                with lock:
                    log.write("in the test\\n" if os.getpid() == pytests else "elsewhere\\n")
                    return x.sin() + torch.ones(2**17).sum() * 0
            pytests = os.getpid()
            torch.autograd.gradcheck(op, torch.ones(3, requires_grad=True))
        """,
    )
    done = project.run("--gradcheck-doctor", "--gradcheck-doctor-json=report.json", module="pytest")
    (op,) = project.ops()
    assert (op["cause"], "memory" in op["checked"]) == ("roundoff", True), done.stdout
    assert project.read("config") == "mine" and "elsewhere" not in project.read("calls")


def test_a_failed_check_stays_failed_and_an_op_that_no_fork_can_run_is_probed_in_place(project):
    project.write(
        "check.py",
        """
        import socket, torch
        from torch.autograd import gradcheck
        print("ran", file=open("runs", "a"))
        ours, theirs = socket.socketpair()
        def wrong(x):
            ours.send(b".") and theirs.recv(1)
            return 2 * x - x.detach()
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        if gradcheck(wrong, x, raise_exception=False):
            open("published", "w")
        gradcheck(torch.sin, x.float())
        gradcheck(torch.cos, x)
        """,
    )
    project.run("watch", "--json=report.json", "check.py")
    assert [op["verdict"] for op in project.ops()] == ["wrong-gradient", "precision", "inconclusive"]
    assert "--keep-going" in project.ops()[2]["findings"][0]["evidence"][0]
    assert project.read("runs") == "ran\n" and not (project.path / "published").exists()
    assert not project.leftovers()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("look()\nprint('ok')", False),
        ("def main():\n    look()\ndef other():\n    work()\nmain()", False),
        ("look()\nwork()", True),
        ("for _ in 'a':\n    look()", True),
        ("def main():\n    look()\nif True:\n    main()\n    work()", True),
    ],
)
def test_whether_later_checks_may_be_left(tmp_path, monkeypatch, source, expected):
    monkeypatch.setattr(later_checks, "INSTALLED", (*later_checks.INSTALLED, __file__))
    (file := tmp_path / "script.py").write_text(source)
    seen = []
    exec(
        compile(source, file, "exec"),
        {"look": lambda: seen.append(later_checks.may_check_later()), "work": list},
    )
    assert seen == [expected]


PROTECTED = """
    import os, pathlib, shutil, subprocess, sys, tempfile
    from os import remove
    from gradcheck_cli.isolation.protection import protect_for_good

    protect_for_good(pathlib.Path(sys.argv[1]))
    pathlib.Path("a").write_text("new")
    assert open("a").read() == "new"
    os.makedirs("runs/1")
    shutil.copy("a", "runs/1/a")
    os.replace("runs/1/a", "b")
    shutil.rmtree("kept")
    with open("b", "r+") as file:
        file.truncate()
    try:
        remove("a")
    except PermissionError:
        print("refused")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["touch", f"{folder}/own"], check=True)
    subprocess.run(sys.argv[2], shell=True)
"""


def test_protected_code_works_and_changes_nothing(project):
    (project.path / "kept").mkdir()
    for name in ("a", "b", "kept/c"):
        project.write(name, "old")
    native = "echo > a; rm b; touch d" if landlock.version() else "true"
    command = [sys.executable, "-c", textwrap.dedent(PROTECTED), project.temporary, native]
    done = subprocess.run(command, cwd=project.path, capture_output=True, text=True)
    assert done.stdout == "refused\n" and "Traceback" not in done.stderr, done.stderr
    found = {
        str(path.relative_to(project.path)): path.is_dir() or path.read_text()
        for path in project.path.rglob("*")
    }
    assert found == {"a": "old", "b": "old", "kept": True, "kept/c": "old"}


@pytest.mark.parametrize(
    ("arguments", "text", "shown"),
    [
        (["--api-key", "abcd"], "bad abcd", "bad ***"),
        (["hub.token=word"], "'word'", "'***'"),
        (["hf_" + "A1" * 30], f"key: 'hf_{'A1' * 18}, x: 1", "key: '*** x: 1"),
        (
            ["--dtype", "float32", "--mode", "gradient", "1e-3"],
            "gradient float32 1e-3",
            "gradient float32 1e-3",
        ),
        ([__file__], f"{__file__}:3", f"{__file__}:3"),
    ],
)
def test_an_argument_that_may_be_a_secret_is_hidden(arguments, text, shown):
    assert Program("train.py", tuple(arguments)).without_secrets(text) == shown


def test_the_error_by_which_a_baseline_knows_a_finding_is_hidden_too():
    found = Finding("error", "exception", None, "It raised.", ["bad abcd"], conditions={"raised": "bad abcd"})
    op = OpResult("op", "error", "exception", None, [found])
    assert "abcd" not in repr(without_secrets(op, Program("train.py", ("--api-key", "abcd"))))


def test_a_compiler_can_use_temporary_files_in_the_users_own_process(project):
    with protected(project.temporary), tempfile.NamedTemporaryFile("w") as source:
        print("int main;", file=source, flush=True)
        assert subprocess.check_output(["cat", source.name]) == b"int main;\n"
        project.write("result", "")
    assert not list(project.path.iterdir())


def test_files_of_others_in_the_temporary_folder_are_not_listed(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(tempfile, "tempdir", str(project.temporary))
    (own := project.temporary / "run").mkdir()
    for file in (own / "weights", project.temporary / "another's log"):
        file.touch()
    named = [str(own), str(project.temporary), str(project.temporary.parent)]
    assert files_written(named, 0.0, ()) == [own / "weights"]
