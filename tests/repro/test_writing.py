"""What a script holds, checked without a run."""

import ast
import builtins
import re
import runpy
import symtable
import sys
from dataclasses import asdict, replace
from typing import get_args

import pytest
import torch
from typer.testing import CliRunner

from gradcheck_cli.checks.contract.data import Rule
from gradcheck_cli.checks.memory.data import Scenario, Setup
from gradcheck_cli.checks.reference.script import DRAW, grad_output_seed
from gradcheck_cli.cli import app
from gradcheck_cli.ops.tensors import OTHER_DRAW, signed_like
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.options import MODES
from gradcheck_cli.repro.folder import file_name
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import Finding
from tests.ops.running import first_case, plan_of
from tests.repro.writing import scripts_for

pytestmark = pytest.mark.usefixtures("own_imports")

OPS = """
import torch

def total(*args, **kwargs):
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    return sum(leaf.sum() if torch.is_tensor(leaf) else len(repr(leaf)) for leaf in leaves)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        return x * by

def make(dtype, device, n):
    return torch.randn(n, 2, dtype=dtype).T.requires_grad_(), torch.nn.Linear(n, 1, dtype=dtype)

def apply(x, layer):
    return layer(x)

net = torch.nn.Linear(3, 2)
"""
X = "inputs: {x: {shape: [2, 3]}}"
WRAPPED = {"pinned": True, "shielded": True, "through_grad": True, "conventions": ["phase"], "masked": False}
VALUE = {
    "distance": 1e-3,
    "limit": 1e-5,
    "error": 1.0,
    "step": 1e-6,
    "witness": "reference",
    "in_float64": False,
}
ALONG = {"direction": {"kind": "scale", "inputs": ["x"], "all_outputs": True}}
COMPARED = {"result": "output", "disagreement": "other", "entry": [0], "bound": 0.1, "relative_error": 0.1}
IN_A_MODE = {
    "circumstance": "",
    "options": {},
    "arguments": {"dims": [0]},
    "in_place": False,
    "pinned": False,
}
SETUP = {"setup": asdict(Setup(Scenario("strided", ((0, "x"),), 0), poison="nan"))}


def write(plan, path, verdict="error", cause="exception", dtype="float64", device="cpu", plain=False, **more):
    params = plan.swept_choices()[0]
    finding = Finding(verdict, cause, None, "", params=params, check="gradcheck", dtype=dtype, seed=3)
    return scripts_for(plan, replace(finding, **more), path, device=device, plain=plain)


@pytest.mark.parametrize(("dtype", "plain"), [("float32", True), ("complex128", False)])
@pytest.mark.parametrize(
    "keys",
    [
        """target: ops.py:total, params: {N: 3, S: [[2, 2]]}, kwargs: {w: {shape: [N], scale: 2, offset: N}},
           inputs: [{shape: [S, 20]}, {a: [{shape: [N], low: -1, high: 2}], b: .inf}, {values: [[1, 2]]},
                    {shape: [2], values: 0.5}, {shape: [4], dtype: int32, high: 9}, {shape: [3], dtype: bool},
                    {shape: [N], init: randperm}, {shape: [], init: ones, dtype: fp16}, torch.half, "it's",
                    N]""",
        f"target: ops.py:Scale, {X}, kwargs: {{by: {{shape: [3]}}}}",
        "target: ops.py:apply, factory: ops.py:make, params: {n: 3}",
        f"target: ops.py:net, {X}",
        f"target: torch.nn:Linear, constructor: {{in_features: 3, out_features: 1}}, {X}",
        f"target: torch.nn:LazyLinear, constructor: [2], {X}",
        f"target: aten::neg, {X}",
        f"target: random.py:total, {X}",
        f"target: my ops.v2.py:total, {X}",
        f"target: pack/inner.py:total, {X}",
    ],
    ids=range(10),
)
def test_a_script_makes_the_very_call_that_was_checked(tmp_path, keys, dtype, plain):
    (tmp_path / "pack").mkdir()
    for name in ("ops.py", "random.py", "my ops.v2.py", "pack/__init__.py"):
        (tmp_path / name).write_text(OPS)
    (tmp_path / "pack" / "inner.py").write_text("from . import total")
    plan, path = plan_of(tmp_path, keys), tmp_path / "repro.py"
    (text,) = write(plan, path, dtype=dtype, plain=plain)
    assert ("flatten_call" not in text) == (
        plain and not re.search("factory|Lazy", keys)
    )  # each hides weights
    sys.modules.pop("ops", None)
    path.write_text(re.sub(r"(?m)^( *)run\(op, inputs\)$", r"\1raise SystemExit((op, inputs))", text))
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(path))
    op, inputs = stopped.value.code
    sys.modules.pop("ops", None)
    checked = first_case(plan, dtype, seed=3)
    assert list(inputs) == [slot.name for slot in checked.slots]
    for mine, theirs in zip(inputs.values(), checked.tensors, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0, check_stride=True)
        assert mine.requires_grad == theirs.requires_grad
    assert torch.equal(op(inputs)[0], checked.call(*checked.tensors)[0])


def test_a_script_draws_the_grad_outputs_of_the_reference_check():
    outputs = [torch.zeros(5, dtype=torch.bfloat16), torch.zeros(2, 3), torch.zeros(4, dtype=torch.complex64)]
    names = {"torch": torch}
    exec(DRAW, names)
    for at, drawn in enumerate(signed_like(outputs, 3 + OTHER_DRAW)):
        assert torch.equal(names["draw"](outputs[at], grad_output_seed(3, at)), drawn)


def kinds_of_finding():
    for entry in catalog.ENTRIES:
        yield entry.verdict, entry.cause, {"conditions": SETUP if entry.verdict == "memory" else {}}
    for rule in get_args(Rule):
        yield "wrong-gradient", "contract", {"conditions": {"rule": rule, "limit": 1e-3, "factor": 16}}
    for conditions in (
        VALUE | WRAPPED | {"sparse": True},
        VALUE | ALONG,
        COMPARED | {"beyond_bound": False},
        {"detached": "output"},
        {"periods": 9, "axes": [0], "sums": []},
        {"replaces_grad": True},
    ):
        yield "wrong-gradient", "value", {"conditions": conditions, "params": {CASE: "size:3=5"}}
    for mode in MODES:
        yield "wrong-output", "value", {"mode": mode, "conditions": IN_A_MODE | {"way": "inputs"}}
    yield "memory", "crash", {"check": "gradgradcheck", "params": {CASE: "config:1"}}


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_every_kind_of_finding_gives_a_whole_script(tmp_path, device):
    plan = plan_of(tmp_path, f"target: torch.sin, reference: torch.sin, {X}")
    for verdict, cause, more in kinds_of_finding():
        if device != "cpu" and verdict != "memory":
            continue
        text = write(plan, tmp_path / "a.py", verdict, cause, device=device, input="x", **more)[-1]
        module = symtable.symtable(text, "a.py", "exec")
        defined = {s.get_name() for s in module.get_symbols() if s.is_assigned() or s.is_imported()}
        assert globals_used(module) - defined - set(dir(builtins)) <= {"__file__", "__annotations__"}
        assert not re.search("(from|import) gradcheck_cli", text)
        assert ("compute-sanitizer --tool" in text) == (device != "cpu")


def globals_used(table):
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return own.union(*map(globals_used, table.get_children()))


def test_text_in_the_header_never_becomes_code(tmp_path):
    plan, path = plan_of(tmp_path, f"target: torch.sin, {X}"), tmp_path / "a.py"
    text = 'a\nboom()\rboom()\x0cboom()\u2028boom()\x00""" \ud800 {x}'
    (hostile,) = write(plan, path, summary=text, evidence=[text], location=text, input=text)
    assert ast.dump(ast.parse(hostile)) == ast.dump(ast.parse(*write(plan, path)))


def test_the_name_of_an_input_never_becomes_code(tmp_path):
    plan, name = plan_of(tmp_path, f"target: torch.sin, {X}"), "'] + boom() + ['\n$when {boom()}"
    rule = {"rule": "drawn-layout", "limit": 1e-3}
    (text,) = write(plan, tmp_path / "a.py", "wrong-gradient", "contract", input=name, conditions=rule)
    nodes = list(ast.walk(ast.parse(text)))
    assert name in [node.value for node in nodes if isinstance(node, ast.Constant)]
    assert "boom" not in [node.id for node in nodes if isinstance(node, ast.Name)]


def test_file_names_are_safe_and_distinct():
    names = ["warp", "Warp", "../warp", "a b", "a/b", "é", "è", "x" * 300]
    files = [file_name(name) for name in names]
    assert files[0] == "repro_warp.py" and len(set(files)) == len(names)
    assert all(re.fullmatch(r"repro_[a-z0-9_-]{1,90}\.py", file) for file in files)


def test_an_unusable_folder_is_refused_before_the_run(tmp_path):
    plan_of(tmp_path, f"target: torch.sin, {X}")
    spec = str(tmp_path / "spec.yaml")
    outcome = CliRunner().invoke(app, ["run", spec, "--save-repro", spec])
    assert outcome.exit_code == 2 and "it is a file" in outcome.stderr
