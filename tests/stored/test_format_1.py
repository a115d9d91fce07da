"""Files that users stored with a release open whole in every later one. Never regenerate them."""

import json
from pathlib import Path

import pytest

from gradcheck_cli.report import json_format
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import label
from gradcheck_cli.session import run_plans
from gradcheck_cli.spec import Overrides, load_specs

FOLDER = Path(__file__).with_name("format-1")


def assert_holds(later, stored):
    """A later release may add keys, and change no value."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(later[key], value)
    elif isinstance(stored, list):
        for pair in zip(later, stored, strict=True):
            assert_holds(*pair)
    else:
        assert later == stored


@pytest.mark.parametrize("name", ["report.json", "first-report.json"])
def test_a_stored_report_loses_nothing_when_read_and_written_again(name):
    report = json_format.read(FOLDER / name)
    assert_holds(json.loads(json_format.render(report)), json.loads((FOLDER / name).read_bytes()))
    assert all(op.name in op_section(op) for op in report.run.ops)


def test_the_stored_spec_gives_the_stored_verdicts_and_trials():
    def essentials(run):
        return [
            (op.name, label(op), op.expect, [{**vars(trial), "detail": None} for trial in op.trials])
            for op in run.ops
            if op.verdict != "memory"  # what an overrun does to a trial is chance
        ], [label(op) for op in run.ops]

    now = run_plans(load_specs([FOLDER / "spec.yaml"], Overrides()), jobs=1)
    assert essentials(now) == essentials(json_format.read(FOLDER / "report.json").run)
