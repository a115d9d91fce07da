import json
import math
from pathlib import Path

import pytest

from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report, Shard
from gradcheck_cli.report.terminal import op_section
from tests.report.samples import AWKWARD, EVERYTHING, result, run_of, trial, with_text_everywhere

STORED = Path(__file__).parents[1] / "stored" / "format-1" / "first-report.json"


@pytest.fixture
def read_text(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "report.json").write_text(text, encoding=encoding)
        return json_format.read(tmp_path / "report.json")

    return read


def key_paths(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(key_paths(item, path) for item in value))
    return {path}


@pytest.mark.parametrize("run", [EVERYTHING, with_text_everywhere(AWKWARD), run_of(interrupted=True)])
def test_a_report_reads_back_whole(run, read_text):
    report = Report(run, shard=Shard(2, 3))
    assert read_text(json_format.render(report)) == report


def test_the_stored_report_still_opens():
    report = json_format.read(STORED)
    assert [op.cause for op in report.run.ops] == ["kink", "value", None, "timeout", None]
    assert report.run.ops[0].fix.settings.nondet_tol == 1e-12
    assert report.exit_code == 1


def test_no_released_key_is_gone():
    written = json.loads(json_format.render(Report(EVERYTHING)))
    assert key_paths(json.loads(STORED.read_bytes())) <= key_paths(written)


def test_what_json_cannot_hold_becomes_a_string(read_text):
    odd = trial(atol=math.inf, params={"p": math.nan, "z": 1j, "size": (2, 3)})
    text = json_format.render(Report(run_of(result(trials=[odd]))))
    written = json.loads(text, parse_constant=pytest.fail)["ops"][0]["trials"][0]
    assert written["params"] == {"p": "nan", "z": "1j", "size": [2, 3]}
    assert read_text(text).run.ops[0].trials[0].atol == math.inf


def test_keys_and_causes_of_a_later_release_are_tolerated(read_text):
    document = json.loads(STORED.read_bytes(), object_hook=lambda keys: keys | {"later": "key"})
    document["ops"][0]["cause"] = "new-cause"
    assert "precision/new-cause" in op_section(read_text(json.dumps(document)).run.ops[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_by_a_windows_shell_opens(read_text, encoding):
    assert read_text(STORED.read_text(), encoding) == json_format.read(STORED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a JSON report"),
        ("[1]", "not a report"),
        ('{"schema": 1, "failures": []}', "not a report"),
        ('{"schema": 2, "ops": []}', "has schema 2.*Upgrade"),
        ('{"schema": 1, "environment": {}, "ops": [{"name": "a"}]}', "damaged report: ops.0.verdict"),
        ('{"schema": 1, "environment": {}, "ops": [], "shard": {"index": 3, "count": 2}}', "shard 3/2"),
    ],
)
def test_what_is_no_report_is_named(read_text, text, message):
    with pytest.raises(json_format.UnreadableReport, match=f"report.json: .*{message}"):
        read_text(text)
