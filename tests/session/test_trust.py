"""Wrong gradients that a large entry, a tie or a compiler could hide, each beside its right twin."""

import random
from pathlib import Path

import pytest
import torch

from gradcheck_cli.report.wording import headline
from gradcheck_cli.results.model import label

OPS = Path(__file__).with_name("modern_ops.py")
WRONG = "wrong-gradient/value"


@pytest.fixture
def diagnosis(examine, plan_of):
    def diagnosis(name, x=None, slip=None, dtype="float64", trials=True, **keys):
        """`x` is a factory's name, or an input of the spec. With no trials, no fix is sought either."""
        if isinstance(x, str):
            keys["factory"] = x
        elif "inputs" not in keys:
            keys["inputs"] = {"x": x or {"shape": [3, 4]}}
        keys |= {"kwargs": {"slip": slip}} if slip else {}
        plan = plan_of(name, file=OPS, dtypes=[dtype], **keys)
        return examine(plan) if trials else examine(plan, settings=())

    return diagnosis


def line_of(text):
    (number,) = (k for k, line in enumerate(OPS.read_text().splitlines(), 1) if text in line)
    return f"{OPS.name}:{number}"


@pytest.mark.parametrize(
    ("x", "dtype"), [("padded", "float64"), ("padded", "float32"), ("large_padded", "float64")]
)
def test_a_padded_row_shelters_no_other(diagnosis, x, dtype):
    assert label(diagnosis("unit_length", x, "projection", dtype)) == WRONG
    assert not diagnosis("unit_length", x, None, dtype).defect


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_nan_is_wrong_where_a_floor_bounds_the_slope(diagnosis, dtype):
    assert label(diagnosis("unit_length", "padded", "no floor", dtype)) == "wrong-gradient/non-finite"
    assert label(diagnosis("root_plus_one", "padded", None, dtype)) == "error/domain"


def test_many_small_errors_add_up(diagnosis):
    logits = {"shape": [2, 3000], "scale": 2}
    assert label(diagnosis("smoothed_loss", logits, "forgets", "float32", repeats=1)) == WRONG
    assert diagnosis("smoothed_loss", logits, None, "float64", repeats=1).defect is False


@pytest.mark.parametrize("x", ["tied", "large_tied"])
def test_tied_elements_share_the_whole_gradient(diagnosis, x):
    result = diagnosis("peak", x, "all")
    assert label(result) == WRONG
    assert "at a tie" in result.findings[0].summary and "tied elements" in result.fix.advice
    assert [diagnosis("peak", x, slip).defect for slip in (None, "first")] == [False, False]


def test_the_compiled_backward_is_the_one_checked(diagnosis):
    assert label(diagnosis("miscompiled")) == WRONG


def test_an_op_that_must_compile_whole_passes(diagnosis):
    assert label(diagnosis("whole_graph")) == "pass"


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch.cond has no backward")
def test_a_higher_order_operator_passes(diagnosis):
    assert label(diagnosis("branching")) == "pass"


def test_a_crash_under_our_own_vmap_is_not_the_ops(diagnosis):
    assert label(diagnosis("aborts_under_vmap", {"shape": [400]})) == "pass"


def test_a_backward_that_draws_another_mask_is_told_so(diagnosis):
    result = diagnosis("recomputes_dropout")
    assert label(result) == WRONG and "random mask" in result.fix.advice


def test_the_node_at_fault_is_named_with_its_line(diagnosis):
    evidence = " ".join(diagnosis("three_stages").findings[0].evidence)
    assert "arises in _FormulaBackward" in evidence
    found = diagnosis("nan_behind_where", {"values": [-1.0, 2.0]}).findings[0]
    assert "begins in SqrtBackward" in " ".join(found.evidence)
    assert found.location.endswith(line_of("root = x.sqrt()"))


def test_the_failure_that_the_user_saw_is_explained_beside_a_worse_one(diagnosis):
    result = diagnosis("abs_ignoring_strides", {"values": [[1.0, -2.0, 2e-4], [0.4, -0.6, 0.8]]}, eps=1e-3)
    assert [label(found) for found in result.findings] == ["wrong-gradient/contract", "precision/kink"]


def test_one_wrong_entry_that_fails_a_trial_is_proven_in_a_large_jacobian(diagnosis):
    result = diagnosis("one_entry_off", {"shape": [700, 10]}, dtype="float32", eps=1e-2, atol=1e-2, repeats=1)
    assert (label(result), result.findings[0].element) == (WRONG, [7, 3])


def test_a_pole_nearby_is_not_taken_for_noise(diagnosis):
    points = {"shape": [20, 2], "init": "uniform", "low": 100, "high": 800}
    mirror = {"values": [[-1.0, 0.0, 600.0], [0.0, 2.0, 1.0], [0.0, 0.0, 1.0]]}
    result = diagnosis("perspective", inputs={"points": points, "matrix": mirror}, repeats=4)
    assert (label(result), result.notes) == ("pass", []) and result.resolution < 1e-4


def block(kind, **fault):
    return {"x": {"shape": [3, 8]}, "weight": {"shape": [8]}, "gate": {"shape": [3, 8]}, "kind": kind} | fault


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("kind", ["gated norm", "attention", "loss"])
def test_an_error_of_the_claimed_resolution_is_found_in_any_input(diagnosis, kind, dtype):
    draws = random.Random(f"{kind} {dtype}")
    keys = {"dtype": dtype, "seed": draws.randrange(1000), "repeats": 1, "trials": False}
    sound = diagnosis("block", inputs=block(kind), **keys)
    assert sound.defect is False
    assert ("no error above" in headline(sound)) == (sound.resolution > 0.01)

    faulty, factor = draws.randrange(3), 1 + draws.choice([-1, 1]) * sound.resolution
    planted = diagnosis("block", inputs=block(kind, faulty=faulty, factor=factor), **keys)
    assert (label(planted), planted.findings[0].input) == (WRONG, ["x", "weight", "gate"][faulty])


def test_a_probe_that_gave_up_is_not_listed_as_checked(diagnosis):
    assert diagnosis("refuses_modes").checked == ["repeatability", "contract", "gradient"]
