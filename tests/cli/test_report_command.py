import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gradcheck_cli.report import files, json_format
from gradcheck_cli.report.document import Report, Shard
from tests.report.samples import EVERYTHING, result, run_of

REPORT = [sys.executable, "-m", "gradcheck_cli", "report"]


def save(name, run, shard=None):
    Path(name).write_text(json_format.render(Report(run, shard=shard)))
    return name


def save_shards(count):
    shards = [Shard(index, count) for index in range(1, count + 1)]
    return [save(f"{shard.index}.json", run_of(*shard.select(EVERYTHING.ops)), shard) for shard in shards]


@pytest.mark.parametrize("count", [1, 2, 7])
def test_shards_in_any_order_merge_into_the_whole_run(doctor, count):
    outcome = doctor("report", *reversed(save_shards(count)), "--json", "-")
    assert outcome.stdout == json_format.render(Report(EVERYTHING))
    assert outcome.exit_code == 1


def test_missing_shards_are_named(doctor):
    outcome = doctor("report", save_shards(3)[1])
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert "missing shard 1/3, 3/3" in outcome.stderr


def test_an_op_in_two_files_is_refused(doctor):
    outcome = doctor("report", save("a.json", run_of(result())), save("b.json", run_of(result())))
    assert outcome.exit_code == 2
    assert "b.json: duplicate op 'op' is already in a.json" in outcome.stderr


def test_every_unreadable_file_is_named(doctor):
    Path("spec.yaml").write_text("ops: []")
    outcome = doctor("report", "spec.yaml", "absent.json")
    assert outcome.exit_code == 2
    assert [line.split(": ")[1] for line in outcome.stderr.splitlines()] == ["spec.yaml", "absent.json"]


def test_an_interrupted_report_keeps_its_code(doctor):
    assert (
        doctor("report", save("a.json", EVERYTHING), save("b.json", run_of(interrupted=True))).exit_code
        == 130
    )


def test_the_gate_is_applied_afresh(doctor):
    path = save("a.json", run_of(result("precision/kink")))
    assert doctor("report", path).exit_code == 0
    outcome = doctor("report", path, "--fail-on", "precision", "--fail-on", "error", "--json", "-")
    assert outcome.exit_code == json.loads(outcome.stdout)["exit_code"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--html", "absent/page.html"],
            "--html: cannot write absent/page.html: its directory does not exist",
        ),
        (["--junit", "."], "--junit: cannot write ."),
        (["--json", "out", "--html", "./out"], "already taken by --json"),
        (["--json", "-", "--markdown", "-"], "already taken by --json"),
        (["--html", "a.json"], "already taken by this command's input"),
        (["--fail-on", "precison"], "did you mean 'precision'?"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(doctor, flags, message):
    outcome = doctor("report", save("a.json", EVERYTHING), *flags)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert [path.name for path in Path().iterdir()] == ["a.json"]


@pytest.mark.parametrize(("label", "code"), [("pass", 3), ("memory/crash", 1)])
def test_one_failed_write_loses_no_other_report(doctor, monkeypatch, label, code):
    def fill_up(path, text, write=files.write_atomically):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, text)

    monkeypatch.setattr(files, "write_atomically", fill_up)
    outcome = doctor("report", save("a.json", run_of(result(label))), "--json", "b.json", "--junit", "b.xml")
    assert outcome.exit_code == code
    assert "--json: cannot write b.json: No space left" in outcome.stderr
    assert label in outcome.stdout
    assert label in Path("b.xml").read_text(encoding="utf-8")


def test_under_github_actions_the_report_is_no_command_and_json_stays_pure(doctor, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    path = save("a.json", run_of(result("memory/crash", notes=["::warning::from the op"])))
    first, *_, resume, annotation = doctor("report", path).stdout.splitlines()
    assert first == f"::stop-commands::{resume.strip(':')}"
    assert annotation.startswith("::error title=op")
    outcome = doctor("report", path, "--json", "-")
    assert (json.loads(outcome.stdout)["schema"], outcome.stderr) == (1, annotation + "\n")


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_a_narrow_encoding_gets_ascii_marks(encoding):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run([*REPORT, "-v", save("a.json", EVERYTHING)], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b".x..x..x..  3/10 fail" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--json", "-"]])
def test_a_closed_pipe_changes_nothing(flags):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [*REPORT, save("a.json", run_of(result())), *flags], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (0, b"")


def test_dev_stdout_appends_to_a_redirected_log():
    log = Path("log")
    log.write_text("earlier\n")
    with log.open("a") as file:
        subprocess.run([*REPORT, save("a.json", EVERYTHING), "--json", "/dev/stdout"], stdout=file)
    assert log.read_text() == "earlier\n" + Path("a.json").read_text()


def test_a_report_past_the_size_limit_is_refused(doctor):
    with Path("huge.json").open("wb") as stream:
        stream.truncate(json_format.MOST_BYTES + 1)
    outcome = doctor("report", "huge.json")
    assert outcome.exit_code == 2 and "huge.json: larger than the limit of 100,000,000" in outcome.stderr


def test_a_refusal_is_short_and_holds_no_workflow_command(doctor):
    twice = save("a.json", run_of(result(name="##[error]" + "x" * 100_000)))
    outcome = doctor("report", *[twice] * 60)
    assert len(outcome.stderr) < 60_000 and outcome.stderr.endswith("and 9 more\n")
    assert "##[" not in outcome.stderr


def test_json_on_stdout_holds_no_workflow_command(doctor):
    outcome = doctor("report", save("a.json", run_of(result(name="##[error]a"))), "--json", "-")
    assert "##[" not in outcome.stdout and json.loads(outcome.stdout)["ops"][0]["name"] == "##[error]a"
