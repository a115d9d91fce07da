import codecs
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradcheck_cli.plans.plan import OpPlan, ParamRange, Setting
from gradcheck_cli.spec import Overrides, SpecError, load_specs
from gradcheck_cli.spec.sources import KernelSource, Symbol

CLEAN = """\
ops:
  - name: a
    target: ops.py:f
    inputs:
      x: {shape: [3]}
    dtypes: [float32]
    checks: [gradcheck]
    eps: [0.001]
"""


def test_an_op_without_settings_gets_the_plan_defaults(load):
    (plan,) = load("ops: [{name: a, kernel: conv}]")
    assert plan == OpPlan(
        "a",
        KernelSource("conv"),
        reproduce="gradcheck-doctor run spec.yaml --only a",
        reproduce_case="gradcheck-doctor run spec.yaml --only a --case",
        declared_at="spec.yaml:1",
    )


def test_every_key_reaches_the_plan(load):
    (plan,) = load("""
        defaults: {repeats: 3, seed: 5, eps: [1e-3, 1e-6], timeout: 9}
        ops:
          - name: a
            target: ops.py:f
            factory: ops.py:make
            device: cuda:1
            checks: [gradcheck, gradgradcheck]
            atol: [0, 1e-2]
            repeats: 2
            max_error: 0.5
            params: {C: [1, 64, 1], mode: max, N: {min: 1, max: 90}}
            search_budget: 7
            expect: precision/kink
    """)
    assert plan.settings == tuple(Setting(eps, atol) for eps in (1e-3, 1e-6) for atol in (0, 1e-2))
    assert (list(plan.seeds), plan.timeout, plan.max_error, plan.search_budget) == ([5, 6], 9, 0.5, 7)
    assert (plan.sweeps, plan.ranges) == ({"C": (1, 64), "mode": ("max",)}, {"N": ParamRange(1, 90)})
    assert (plan.device, plan.expect, plan.declared_at) == ("cuda:1", "precision/kink", "spec.yaml:4")
    assert plan.checks == ("gradcheck", "gradgradcheck")
    assert plan.source.factory == Symbol(Path("ops.py").resolve(), "make")
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN + "---\n",
        CLEAN + "    kwargs:\n",
        *(CLEAN.replace("[float32]", name) for name in ("Float32", "fp32", "torch.float32", "[float, FP32]")),
        *(CLEAN.replace("[0.001]", number) for number in ("1e-3", "1E-03", ".001", "'1e-3'")),
        CLEAN.replace("[gradcheck]", "gradcheck"),
        CLEAN.replace("[3]", "3"),
        CLEAN.replace("ops.py:f", "./ops.py::f"),
    ],
)
def test_a_spec_as_people_save_it_equals_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


def test_paths_start_from_the_spec_and_may_hold_spaces_and_accents(tmp_path):
    folder = tmp_path / "mes opérations"
    folder.mkdir()
    (folder / "déjà vu.py").touch()
    (folder / "spéc.yaml").write_bytes(CLEAN.replace("ops.py", "déjà vu.py").encode())
    (plan,) = load_specs([folder / "spéc.yaml"], Overrides())
    assert plan.source.target.origin == folder / "déjà vu.py"


@pytest.mark.parametrize("name", ["007", "no", "1e3", "2024-01-01", "None"])
def test_a_name_stays_as_typed(load, name):
    assert load(f"ops: [{{name: {name}, kernel: conv}}]")[0].name == name


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(load):
    (plan,) = load("""
        x-a: &a {seed: 1, repeats: 1}
        x-b: &b {seed: 2, timeout: 2, kernel: conv}
        ops:
          - {repeats: 3, <<: [*a, *b], name: a}
    """)
    assert (plan.seed, plan.timeout, plan.repeats) == (1, 2, 3)


def test_an_op_does_not_inherit_the_rivals_of_its_own_keys(load):
    kernel, made = load("""
        defaults: {target: ops.py:f, inputs: [{shape: [3]}]}
        ops: [{name: a, kernel: conv, fault: surplus-threads}, {name: b, factory: ops.py:g}]
    """)
    assert kernel.source == KernelSource("conv", "surplus-threads")
    assert made.source.arguments.args == ()


def test_a_param_that_nothing_names_gets_a_note(load):
    assert "stride has no effect" in load(CLEAN + "    params: {stride: [1, 2]}")[0].notes[0]


@pytest.mark.parametrize(
    ("named", "flag", "device", "skipped"),
    [
        ("auto", "cpu", "cpu", False),
        ("cpu", "CUDA", "cuda", False),
        ("cuda", "cuda:1", "cuda:1", False),
        ("cuda", "auto", "cuda", False),
        ("cuda:1", "cpu", "cuda:1", True),
    ],
)
def test_the_device_flag_wins_but_moves_no_cuda_op_to_the_cpu(load, named, flag, device, skipped):
    (plan,) = load(f"{CLEAN}    device: {named}", device=flag)
    assert (plan.device, plan.skip_reason is not None) == (device, skipped)


def test_flags_select_and_override(load):
    text = "ops: [{name: a, kernel: conv}, {name: b, kernel: conv, seed: 9}]"
    (plan,) = load(text, only=("b",), seed=0, repeats=2, device="cpu")
    assert list(plan.seeds) == [0, 1]
    assert plan.reproduce == "gradcheck-doctor run spec.yaml --only b --device cpu --seed 0 --repeats 2"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("written", "words"),
    [
        ('"it\'s $HOME *"', ["--only", "it's $HOME *"]),
        ("-x", ["--only=-x"]),
        (r'"é\e[1m\n\\ab"', ["--only", "é\x1b[1m\n\\ab"]),
    ],
)
def test_a_shell_reads_the_reproduce_command_back(tmp_path, monkeypatch, written, words):
    monkeypatch.chdir(tmp_path)
    Path("-a b.yaml").write_bytes(f"ops:\n- name: {written}\n  kernel: conv".encode())
    (plan,) = load_specs([Path("-a b.yaml")], Overrides())
    echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {plan.reproduce}"]).decode()
    assert plan.reproduce.isprintable()
    assert echoed.split("\0")[2:-1] == ["./-a b.yaml", *words]


def test_names_are_unique_across_files_but_a_file_may_be_given_twice(load):
    load(CLEAN)
    shutil.copy("spec.yaml", "other.yaml")
    assert len(load_specs([Path("spec.yaml"), Path("spec.yaml").resolve()], Overrides())) == 1
    with pytest.raises(SpecError) as caught:
        load_specs([Path("spec.yaml"), Path("gone.yaml"), Path("other.yaml")], Overrides())
    assert str(caught.value).splitlines() == [
        "gone.yaml: cannot read the spec: No such file or directory",
        "other.yaml:2: duplicate op name 'a', first at spec.yaml:2",
    ]


def test_reading_specs_imports_no_torch():
    code = "import sys, gradcheck_cli.spec.starter; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
