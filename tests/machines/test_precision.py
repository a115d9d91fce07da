"""Torch's precision switches reach a worker whole, by whichever of its interfaces they were set."""

import operator
import pickle
from contextlib import suppress

import pytest
import torch

from gradcheck_cli import diagnose
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.torch_internals.precision import Precision, full_float32

HAS_FP32_FLAGS = hasattr(torch.backends, "fp32_precision")
FP32_FLAGS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"]
PUBLIC = [
    *(f"{owner}.fp32_precision" for owner in FP32_FLAGS),
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.allow_tf32",
    "cudnn.benchmark",
    "mkldnn.enabled",
    "cuda.matmul.allow_tf32",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
]
SETTINGS = [
    {"matmul": "medium"},
    {"matmul": "high", "cudnn.allow_tf32": False},
    {"matmul": "medium", "cuda.matmul.allow_tf32": False, "cudnn.benchmark": True},
    {"cudnn.benchmark": True, "mkldnn.enabled": False},
    {"cuda.matmul.allow_bf16_reduced_precision_reduction": False},
    {"fp32_precision": "tf32"},
    {"fp32_precision": "ieee"},
    {"fp32_precision": "bf16"},
    {"fp32_precision": "tf32", "cudnn.conv.fp32_precision": "ieee"},
    {"cuda.matmul.fp32_precision": "tf32"},
    {"cudnn.fp32_precision": "ieee", "mkldnn.conv.fp32_precision": "bf16"},
    {"matmul": "high", "mkldnn.matmul.fp32_precision": "bf16"},
    {"matmul": "medium", "cuda.matmul.fp32_precision": "ieee"},
]


@pytest.fixture(autouse=True)
def usual(monkeypatch):
    """Torch's test harness, if any test has imported it, has frozen the public flags."""
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    before = Precision.now()
    yield before
    before.adopt()


def choose(settings):
    if not HAS_FP32_FLAGS and any("fp32" in name for name in settings):
        pytest.skip("this torch has only the older flags")
    for name, value in settings.items():
        owner, _, flag = f"backends.{name}".rpartition(".")
        if name == "matmul":
            torch.set_float32_matmul_precision(value)
        else:
            setattr(operator.attrgetter(owner)(torch), flag, value)


def as_users_see_it():
    """Leaves out each flag that torch refuses to tell."""
    seen = {}
    for name in PUBLIC:
        with suppress(RuntimeError, AttributeError):
            seen[name] = operator.attrgetter(name)(torch.backends)
    with suppress(RuntimeError):
        seen["matmul"] = torch.get_float32_matmul_precision()
    return seen


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_state_is_carried_even_where_flags_are_frozen(usual, settings):
    at_first = as_users_see_it()
    choose(settings)
    chosen, carried = as_users_see_it(), pickle.dumps(TorchSettings.now())
    usual.adopt()
    assert as_users_see_it() == at_first != chosen
    torch.backends.disable_global_flags()
    pickle.loads(carried).adopt()
    assert as_users_see_it() == chosen


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tf32_can_be_turned_off_for_a_while(settings):
    choose(settings)
    chosen = as_users_see_it()
    torch.backends.disable_global_flags()
    with full_float32():
        inside = as_users_see_it()
    assert inside["matmul"] == "highest"
    assert inside["cudnn.allow_tf32"] is inside["cuda.matmul.allow_tf32"] is False
    assert {inside.get(f"{owner}.fp32_precision", "ieee") for owner in FP32_FLAGS} == {"ieee"}
    assert as_users_see_it() == chosen


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"matmul": "medium"}, {"cuda.matmul.fp32_precision": "tf32"}], ids=str)
def test_tf32_is_named_however_it_was_turned_on(settings):
    choose(settings)
    torch.manual_seed(0)
    weight, x = torch.randn(64, 64, device="cuda"), torch.randn(16, 64, device="cuda", requires_grad=True)
    if torch.allclose((x @ weight).double(), x.double() @ weight.double(), rtol=0, atol=1e-4):
        pytest.skip("this GPU does not use TF32 here")
    result = diagnose(lambda x: x @ weight, [x], eps=1e-3, atol=1e-4, rtol=1e-2)
    said = [line for found in result.findings for line in (found.summary, *found.evidence)]
    assert result.defect is False, result
    assert any("TF32 is turned off" in line for line in said), said
