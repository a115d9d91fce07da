"""The bundled configs, from plan to verdict."""

from pathlib import Path

import pytest

from gradcheck_cli.native.sanitizer import find_sanitizer
from gradcheck_cli.results.model import label
from gradcheck_cli.spec import Overrides, load_specs
from gradcheck_cli.system.environment import CONFIGS_DIR


def plans_of(config):
    return {plan.name: plan for plan in load_specs([CONFIGS_DIR / config], Overrides())}


def on_each_device(config):
    return [
        pytest.param(plan, device, id=f"{name}-{device}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for name, plan in plans_of(config).items()
        for device in ("cpu", "cuda")
        if plan.device in ("auto", device)
    ]


@pytest.mark.parametrize(("plan", "device"), on_each_device("demo.yaml"))
def test_the_demo_ends_as_expected(examine, plan, device):
    result = examine(plan, device=device, repeats=3)
    assert label(result) == plan.expect
    if result.cause == "out-of-bounds" and (device == "cpu" or find_sanitizer()):
        assert Path(result.findings[0].location.rpartition(":")[0]).suffix == ".cu"
    if result.cause == "reordering":
        origin = "index_add_" if plan.name == "stft-abs" else "It starts inside"
        assert origin in " ".join(result.findings[0].evidence)


@pytest.mark.parametrize(("plan", "device"), on_each_device("kernels.yaml"))
def test_the_correct_kernels_pass(examine, plan, device):
    result = examine(plan, device=device, repeats=1)
    assert result.verdict == "pass", result.findings
    assert {trial.check for trial in result.trials} == {"gradcheck", "gradgradcheck"}


def test_the_search_finds_the_surplus_threads_and_shrinks_them(examine):
    found = examine(plans_of("search-conv.yaml")["conv-overrun"], device="cpu").findings[0]
    assert found.cause == "out-of-bounds"
    assert [found.params[name] for name in ("dims", "channels", "kernel_size")] == [1, 1, 2]
    assert "fails from kernel_size=2" in found.boundary


def test_an_op_that_needs_a_missing_gpu_is_skipped(examine):
    assert examine(plans_of("demo.yaml")["dcn-race"], device="cuda:99").verdict == "skipped"
