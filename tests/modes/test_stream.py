import builtins
import symtable
from dataclasses import replace

import pytest
import torch

from gradcheck_cli.plans.options import read_modes
from gradcheck_cli.results.model import Finding, Status, label
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.system.environment import CONFIGS_DIR
from gradcheck_cli.torch_internals.modes import keep_stream_busy
from tests.repro.writing import scripts_for


def test_it_is_part_of_all():
    assert "stream" in read_modes("all")


def test_a_cpu_only_lists_it(try_mode):
    outcome = try_mode("stream", "project")
    assert not outcome.findings
    assert [(each.what, each.status) for each in outcome.obligations] == [("stream", Status.NOT_APPLICABLE)]


def test_its_script_defines_all_that_it_uses(tmp_path):
    (plan,) = load_specs([CONFIGS_DIR / "demo.yaml"], Overrides(only=("conv-stream",)))
    known = {
        "way": "early",
        "circumstance": "",
        "options": {},
        "arguments": {},
        "in_place": False,
        "pinned": False,
    }
    found = Finding("wrong-output", "value", True, "", dtype="float64", mode="stream", conditions=known)
    (text,) = scripts_for(plan, found, tmp_path / "a.py", plain=False)
    table = symtable.symtable(text, "a.py", "exec")
    used = {s.get_name() for scope in table.get_children() for s in scope.get_symbols() if s.is_global()}
    defined = {s.get_name() for s in table.get_symbols() if s.is_local()}
    assert "keep_stream_busy" in used and used <= defined | set(vars(builtins))


@pytest.mark.gpu
def test_a_busy_stream_has_work_pending():
    keep_stream_busy(0.2)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_told_from_its_twin():
    (faulty,) = load_specs([CONFIGS_DIR / "demo.yaml"], Overrides(only=("conv-stream",)))
    with Session(jobs=1) as session:
        wrong, right = session.run([faulty, replace(faulty, source=replace(faulty.source, fault=None))]).ops
    assert (label(wrong), wrong.findings[0].mode) == ("wrong-output/value", "stream")
    assert "getCurrentCUDAStream" in wrong.fix.advice
    assert right.verdict == "pass" and "stream" in right.checked
