import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_CPU = ("function", "module", "extension", "fused_kernel")


def check(folders, scratch):
    """The ops' results by name, all of which must be as their specs expect."""
    specs = [EXAMPLES / folder / "spec.yaml" for folder in folders]
    command = [sys.executable, "-m", "gradcheck_cli", "run", *specs, "--repeats=2", "--jobs=1", "--json=-"]
    with_ninja = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(scratch), "PATH": with_ninja}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    ops = {op["name"]: op for op in json.loads(done.stdout)["ops"]}
    assert {name: op["findings"] for name, op in ops.items() if not op["expect_met"]} == {}
    return ops


def passes_stock(op):
    return {trial["outcome"] for trial in op["trials"]} == {"pass"}


def test_the_examples_end_as_their_specs_and_comments_say(tmp_path):
    ops = check(ON_CPU, tmp_path)
    assert len(ops) == 9
    assert passes_stock(ops["erf-rounded"]) and passes_stock(ops["cube-ignoring-strides"])
    assert ops["rms-norm-detached"]["findings"][0]["input"] == "x"
    assert "the last 6 columns" in ops["swiglu-whole-blocks"]["findings"][0]["summary"]


@pytest.mark.gpu
def test_the_triton_example(tmp_path):
    pytest.importorskip("triton")
    assert list(check(["triton_kernel"], tmp_path)) == ["softsign", "softsign-unmasked"]


def test_no_example_goes_untested():
    assert {spec.parent.name for spec in EXAMPLES.glob("*/spec.yaml")} == {*ON_CPU, "triton_kernel"}
