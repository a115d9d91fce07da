from dataclasses import replace

import pytest

from gradcheck_cli.model import Status, label
from gradcheck_cli.options import read_modes
from gradcheck_cli.resources import CONFIGS_DIR
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs


def test_it_is_part_of_all():
    assert "stream" in read_modes("all")


def test_a_cpu_only_lists_it(try_mode):
    outcome = try_mode("stream", "project")
    assert not outcome.findings
    assert [(each.what, each.status) for each in outcome.obligations] == [("stream", Status.NOT_APPLICABLE)]


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_told_from_its_twin():
    (faulty,) = load_specs([CONFIGS_DIR / "demo.yaml"], Overrides(only=("conv-stream",)))
    with Session(jobs=1) as session:
        wrong, right = session.run([faulty, replace(faulty, source=replace(faulty.source, fault=None))]).ops
    assert (label(wrong), wrong.findings[0].mode) == ("wrong-output/value", "stream")
    assert "getCurrentCUDAStream" in wrong.fix.advice
    assert right.verdict == "pass" and "stream" in right.checked
