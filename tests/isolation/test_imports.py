"""Torch's compiler is imported only for ops that need it, and an import is not a hang."""

import pytest
import yaml

from gradcheck_cli.session import run_plans
from gradcheck_cli.spec import Overrides, load_specs

# Each worker notes whether it has the compiler at each call.
NOTES = """
import sys, torch
def note(when):
    with open(__file__ + "." + when, "a") as file:
        print("torch._dynamo" in sys.modules, file=file)
"""
COMPILES_IN_ITS_CALL = """
def backend(graph, inputs):
    with open(__file__ + ".graphs", "a") as file:
        print(*(node.target.__name__ for node in graph.graph.nodes if callable(node.target)), file=file)
    return graph
def inner(x):
    return torch.sin(x) * x
def op(x):
    return torch.compile(inner, backend=backend)(x)
"""


@pytest.fixture
def check(tmp_path):
    def run(source, **keys):
        (tmp_path / "op.py").write_text(NOTES + source)
        op = {"name": "op", "target": "op.py:op", "inputs": [{"shape": [3]}], "device": "cpu", "repeats": 2}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [{**op, **keys}]}))
        (result,) = run_plans(load_specs([tmp_path / "spec.yaml"], Overrides()), jobs=1).ops
        return result.verdict, result.cause

    return run


def lines(path):
    return path.read_text().splitlines()


def test_a_plain_op_never_waits_for_the_compiler(check, tmp_path):
    assert check("def op(x):\n    note('call')\n    return x.sin()") == ("pass", None)
    assert set(lines(tmp_path / "op.py.call")) == {"False"}


def test_only_the_first_worker_that_needs_the_compiler_imports_it(check, tmp_path):
    op = "def op(x):\n    note('call')\n    import torch._dynamo\n    return x.sin()"
    assert check(op) == ("pass", None)
    first, *later = lines(tmp_path / "op.py.call")
    assert (first, set(later)) == ("False", {"True"})


def test_the_probes_stay_out_of_what_an_op_compiles(check, tmp_path):
    assert check(COMPILES_IN_ITS_CALL) == ("pass", None)
    assert set(lines(tmp_path / "op.py.graphs")) == {"sin mul"}


def test_a_call_that_keeps_importing_has_not_hung(check, tmp_path):
    for index in range(8):
        (tmp_path / f"slow{index}.py").write_text(
            "import os, time\n"
            "if not os.path.exists(__file__ + '.seen'):\n"
            "    open(__file__ + '.seen', 'w').close()\n"
            "    time.sleep(0.3)\n"
        )
    imports = ", ".join(f"slow{index}" for index in range(8))
    assert check(f"def op(x):\n    import {imports}\n    return x.sin()", timeout=1.5) == ("pass", None)


def test_a_call_that_retries_one_import_for_ever_has_hung(check):
    retry = "def op(x):\n  while True:\n    try: import absent\n    except ImportError: pass"
    assert check(retry, timeout=0.5) == ("error", "timeout")
