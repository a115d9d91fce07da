"""Stopping a script loses nothing, and leaves nothing behind."""

import gzip
import signal
import tarfile
import zipfile

import pytest
import torch

from gradcheck_cli.supervision import running
from gradcheck_cli.supervision.folder import Folder
from gradcheck_cli.supervision.program import Program, Task
from tests.processes import processes_in, wait_until

BUSY_SCRIPT = """
    import atexit, gzip, io, subprocess, tarfile, tempfile, threading, time, zipfile, torch

    class Slow(io.FileIO):
        def write(self, data):
            time.sleep(0.02)
            return super().write(data)

    def save():
        with Slow("last.pt", "w") as file:
            torch.save({index: torch.ones(9) for index in range(9)}, file)

    atexit.register(lambda: open("best.pt", "w"))
    model = torch.nn.Linear(4, 4)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    with (
        gzip.open("log.gz", "at") as log, zipfile.ZipFile("all.zip", "a") as archive,
        open("raw", "a+b") as raw, tarfile.open("all.tgz", "w:gz") as tar,
        tempfile.TemporaryDirectory(), tempfile.TemporaryDirectory(dir="."),
    ):
        tempfile.mkdtemp()
        try:
            for step in range(1, 9):
                model(torch.ones(4)).sum().backward()
                print(step, file=log)
                archive.writestr(str(step), "x")
                raw.write(b"x")
                tar.add(__file__, str(step))
                if step == 2:
                    threading.Thread(target=save, daemon=True).start()
                    subprocess.Popen("exec > copied; echo first; sleep 0.7; echo second", shell=True)
                    with open("predictions", "w") as file:
                        print(len(model(torch.ones(4))), file=file)
        finally:
            torch.save(model, "best.pt")
"""


def test_a_scan_ends_every_write_and_saves_nothing_more(project):
    project.write("train.py", BUSY_SCRIPT)
    project.write("best.pt", "good")
    project.write("raw", "old")
    (project.path / "log.gz").write_bytes(gzip.compress(b"0\n"))
    with zipfile.ZipFile(project.path / "all.zip", "w") as archive:
        archive.writestr("0", "x")
    done = project.run("scan", "--steps=2", "--json=report.json", "train.py")
    assert done.returncode == 0, done.stderr
    assert len(torch.load(project.path / "last.pt")) == 9
    assert gzip.decompress((project.path / "log.gz").read_bytes()).split() == [b"0", b"1", b"2"]
    with zipfile.ZipFile(project.path / "all.zip") as archive, tarfile.open(project.path / "all.tgz") as tar:
        assert (archive.namelist(), tar.getnames()) == (["0", "1", "2"], ["1", "2"])
    texts = [project.read(name) for name in ("raw", "copied", "predictions", "best.pt")]
    assert texts == ["oldxx", "first\nsecond\n", "4\n", "good"]
    assert not project.leftovers() and not list(project.path.glob("tmp*"))
    assert done.stderr.startswith("Running train.py for real")
    listed = "Written while the script ran: all.tgz, all.zip, copied, last.pt, log.gz, predictions, raw."
    assert listed in done.stderr and listed in project.ops()[0]["notes"]


RANK = """
    import os, time
    open(f"ready{os.environ['RANK']}", "w").close()
    try:
        time.sleep(600)
    finally:
        open("model.pt", "w")
"""


def test_a_signal_before_the_first_backward_ends_every_rank(project):
    project.write("train.py", RANK)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = project.start("scan", *launcher, "train.py")
    wait_until(lambda: len(list(project.path.glob("ready*"))) == 2)
    process.terminate()
    assert project.finish(process).returncode == 130
    assert not project.leftovers() and not (project.path / "model.pt").exists()


WRITER = """
    import gzip, subprocess, time
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    log = gzip.open("log.gz", "at")
    log.write("kept")
    with open("last.pt", "wb", 0) as file:
        for _ in range({chunks}):
            file.write(b"x")
            time.sleep(0.05)
    open("best.pt", "w")
"""


@pytest.mark.parametrize(("command", "number"), [("scan", signal.SIGINT), ("watch", signal.SIGKILL)])
def test_a_signal_lets_the_write_under_way_finish_and_no_other_begin(project, command, number):
    project.write("train.py", WRITER.format(chunks=30))
    process = project.start(command, "train.py")
    wait_until((project.path / "last.pt").exists)
    process.send_signal(number)
    project.finish(process)
    wait_until(lambda: not project.leftovers())
    assert project.read("last.pt") == "x" * 30 and not (project.path / "best.pt").exists()
    assert gzip.decompress((project.path / "log.gz").read_bytes()) == b"kept"


def test_a_slow_start_and_a_wait_that_runs_out_are_both_said(project, monkeypatch, capsys):
    project.write("train.py", WRITER.format(chunks=10**6))
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(running, "_FIRST_NOTICE", 0.0)
    with running.Running(
        Program("train.py"), Folder.create(project.temporary), Task("builtins:id", 0.2)
    ) as run:
        wait_until((project.path / "last.pt").exists)
        run.say_if_slow("step")
    said = capsys.readouterr().err
    assert "has not reached its first step" in said
    assert f"The wait ran out before the script had finished writing {project.path / 'last.pt'}" in said
    monkeypatch.undo()
    assert not processes_in(project.path)
