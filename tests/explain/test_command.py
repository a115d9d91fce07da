import io
import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from gradcheck_cli.commands.explain import explain
from gradcheck_cli.explain import explain_text, reading
from gradcheck_cli.explain.starter import starter_spec
from gradcheck_cli.results.catalog import ENTRIES
from gradcheck_cli.spec import Overrides, load_specs
from tests.explain.logs import AGREEING, CAFFE2, HALVED, KNOWN, SANITIZER

app = typer.Typer(add_completion=False)
app.command()(explain)


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(app, list(arguments), input=stdin)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ci.log").write_text(AGREEING)
    return tmp_path


def test_the_report_gives_verdict_evidence_and_steps():
    result = invoke("ci.log")
    assert result.exit_code == 0
    for expected in ("precision/kink", "low confidence", "input 1", "eps=1e-3", "0.7716", "wrong-gradient"):
        assert expected in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 110


@pytest.mark.parametrize("source", [[], ["-"]])
def test_json_takes_the_place_of_the_report(source):
    document = json.loads(invoke(*source, "--json", "-", stdin=AGREEING).stdout)
    (failure,) = document["failures"]
    assert document["schema"] == 1
    assert {
        "symptom": "jacobian-mismatch",
        "verdict": "precision",
        "cause": "kink",
        "confidence": "low",
        "output_index": 0,
        "input_index": 1,
        "settings": {"eps": 1e-3, "atol": 1e-4, "rtol": 1e-2},
        "alternatives": ["wrong-gradient"],
    }.items() <= failure.items()
    assert all(isinstance(text, str) for text in failure["evidence"] + failure["next_steps"])


def test_a_text_without_a_failure_exits_with_3_and_writes_no_spec(folder):
    result = invoke("--json", "out.json", "--spec", "op.yaml", stdin="all passed")
    assert result.exit_code == 3
    assert json.loads((folder / "out.json").read_text())["failures"] == []
    assert not (folder / "op.yaml").exists()


def test_several_logs_are_ranked_together(folder):
    (folder / "gpu.log").write_text(SANITIZER)
    failures = json.loads(invoke("ci.log", "gpu.log", "--json", "-").stdout)["failures"]
    assert [failure["file"] for failure in failures] == ["gpu.log", "ci.log"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings(folder, encoding):
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    (folder / "ci.log").write_bytes(f"{mark}café\n{HALVED}".replace("\n", "\r\n").encode(encoding))
    assert "wrong-gradient/value" in invoke("ci.log").stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.log"], "no such file"),
        (["kinks"], "Did you mean the catalog entry kink?"),
        (["."], "directory"),
        (["x" * 5000], "too long"),
        (["model.bin"], "binary"),
        (["log.gz"], "compressed"),
        (["kink", "--json", "-"], "need a log"),
        (["ci.log", "--json", "ci.log"], "already taken by the log"),
        (["ci.log", "--spec", "ci.log"], "already exists"),
        (["ci.log", "--json", "a", "--spec", "./a"], "already taken by --json"),
        (["ci.log", "--json", "nowhere/out.json"], "cannot write"),
    ],
)
def test_refusals_name_their_cause_and_lose_nothing(folder, arguments, complaint):
    (folder / "model.bin").write_bytes(bytes(range(256)) * 9)
    (folder / "log.gz").write_bytes(b"\x1f\x8b\x08")
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert (folder / "ci.log").read_text() == AGREEING


def test_a_log_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "LIMIT_MIB", 1)
    assert len(reading.read_log(io.BytesIO(b"a" * 2**20))) == 2**20
    with pytest.raises(reading.UnreadableLog, match="larger than 1 MiB"):
        reading.read_log(io.BytesIO(b"a" * (2**20 + 1)))


def test_quoted_text_cannot_steer_the_terminal():
    output = invoke(stdin="[bold]\x9b2J \x1bc\u202e Segmentation fault").stdout
    assert "[bold]" in output
    assert not {"\x1b", "\x9b", "\u202e"} & set(output)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.label)
def test_every_catalog_entry_can_be_looked_up(entry):
    result = invoke(entry.cause or entry.verdict)
    assert result.exit_code == 0
    assert entry.remedy in " ".join(result.stdout.split())


def test_a_file_wins_over_a_catalog_entry(folder):
    (folder / "kink").write_text(HALVED)
    assert "wrong-gradient/value" in invoke("kink").stdout


def test_the_starter_spec_holds_what_the_log_shows(folder):
    assert (
        invoke("--spec", "op.yaml", stdin="x = torch.randn(2, 3, requires_grad=True)\n" + AGREEING).exit_code
        == 0
    )
    text = (folder / "op.yaml").read_text()
    for line in ("target: ops.py:Warp.apply", "device: cuda", "[float32, float64]", "eps: 0.001", "[2, 3]"):
        assert line in text
    assert "{stride: 2, size: 5, pad: True}" in starter_spec(explain_text(CAFFE2))


def test_the_starter_spec_repeats_the_kind_of_check():
    against_reference = starter_spec(explain_text(KNOWN["most elements"][0]))
    assert "reference: ops.py:" in against_reference
    assert "checks: [reference]" in against_reference
    in_forward_mode = HALVED.replace("Jacobian mismatch", "Jacobian computed with forward mode mismatch")
    assert "modes: [forward]" in starter_spec(explain_text(in_forward_mode))


@pytest.mark.parametrize("name", KNOWN)
def test_every_starter_spec_loads(folder, name):
    (folder / "ops.py").write_text("class Warp: ...\ndef my_op(x): ...\nmy_reference = my_op\n")
    invoke("--spec", "op.yaml", stdin=KNOWN[name][0])
    assert len(load_specs([folder / "op.yaml"], Overrides())) == 1


def test_explaining_imports_nothing_heavy():
    script = (
        "import sys, gradcheck_cli.report.explanation, gradcheck_cli.explain.starter;"
        "print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
