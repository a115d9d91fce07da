"""Each mode on faulty ops and their right twins."""

import pytest
import torch

from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.results.model import label

DTYPES = ["float64", "float32", "bfloat16"]


WITH_STRIDES_IN_OPCHECK = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="on the CPU, only Inductor compares the strides"
)


def only_finding(outcome, mode):
    (found,) = outcome.findings
    assert found.mode == mode and found.defect and outcome.finished
    return found


def is_clean(outcome):
    return outcome.finished and not outcome.findings and not outcome.notes


@pytest.mark.parametrize("dtype", [*DTYPES, "float16"])
@pytest.mark.parametrize("mode", ["forward", "vmap", "autocast", "checkpoint"])
def test_a_right_op_agrees(try_mode, mode, dtype):
    assert is_clean(try_mode(mode, "gate", dtype=dtype))


@pytest.mark.parametrize("mode", ["forward", "vmap", "checkpoint"])
def test_complex_ops_agree(try_mode, mode):
    assert is_clean(try_mode(mode, "guarded", dtype="complex128"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_missing_term_of_a_jvp_names_its_input(try_mode, dtype):
    found = only_finding(try_mode("forward", "gate", "missing-term", dtype), "forward")
    assert (label(found), found.input) == ("wrong-gradient/value", "w")
    assert "jvp" in advice_for(found).advice


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_one_entry_of_a_tangent_that_is_slightly_off_is_located(try_mode, dtype):
    found = only_finding(try_mode("forward", "gate", "one-entry", dtype, x={"shape": [50, 4]}), "forward")
    assert "output[1, 1]" in found.summary


@pytest.mark.parametrize(("fault", "cause"), [("cross-term", "value"), ("unsaved", "contract")])
def test_other_faults_of_a_jvp(try_mode, fault, cause):
    assert label(only_finding(try_mode("forward", "gate", fault), "forward")) == f"wrong-gradient/{cause}"


def test_a_slip_that_python_calls_unsupported_is_no_refusal(try_mode):
    assert "NoneType" in only_finding(try_mode("forward", "gate", "none-tangent"), "forward").evidence[0]


def test_a_silent_zero_tangent_is_a_defect(try_mode):
    assert "silently zero" in only_finding(try_mode("forward", "detached_tangent"), "forward").summary


def test_forward_over_reverse(try_mode):
    assert is_clean(try_mode("forward", "gate", order=2))


def test_a_kink_is_not_blamed_and_hides_nothing(try_mode):
    on_kinks = {"shape": [3, 4], "init": "zeros"}
    assert is_clean(try_mode("forward", "rectify", x=on_kinks))
    only_finding(try_mode("forward", "rectify", "slope", x=on_kinks), "forward")


@pytest.mark.parametrize(("mode", "name", "fault"), [("forward", "project", None), ("vmap", "project", None)])
def test_a_refusal_is_a_note_and_is_not_counted_as_checked(try_mode, mode, name, fault):
    outcome = try_mode(mode, name, fault)
    assert not outcome.findings and not outcome.finished
    assert f"refuses the mode {mode}" in outcome.notes[0]


def test_a_rule_may_refuse_one_way(try_mode):
    outcome = try_mode("vmap", "gate", "refuses-unbatched")
    assert outcome.finished and not outcome.findings and "batch both inputs" in outcome.notes[0]


@pytest.mark.parametrize(
    ("fault", "when"),
    [
        ("first-sample", "x in dimension 0, w in"),
        ("ignores-dim", "x in dimension 2"),
        ("ignores-none", "only x"),
    ],
)
def test_faults_of_a_vmap_rule(try_mode, fault, when):
    found = only_finding(try_mode("vmap", "gate", fault), "vmap")
    assert found.verdict == "wrong-output" and when in found.evidence[0]
    assert "in_dims" in advice_for(found).advice


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, None),
        ("mixes", "wrong-gradient/contract"),
        ("scaled", "wrong-gradient/value"),
        ("half", "wrong-output/contract"),
    ],
)
def test_autocast(try_mode, device, fault, expected):
    outcome = try_mode("autocast", "project", fault, device=device)
    if expected is None:
        assert is_clean(outcome)
    else:
        found = only_finding(outcome, "autocast")
        assert (label(found), found.dtype) == (expected, "float32")
        assert "custom_bwd" in advice_for(found).advice


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(2))
def test_cancellation_and_kinks_under_autocast_are_not_blamed(try_mode, device, seed):
    how = {"seed": seed, "device": device}
    outcome = try_mode("autocast", "cancelling", x={"shape": [64, 4]}, **how)
    only_finding(try_mode("autocast", "project", "scaled", **how), "autocast")
    assert outcome.finished and not outcome.findings


@pytest.mark.parametrize("seed", range(2))
def test_a_mode_may_skip_the_rounding_of_16_bit_steps_but_not_be_12_per_cent_off(try_mode, seed):
    how = {"dtype": "bfloat16", "seed": seed, "x": {"shape": [64, 4]}}
    assert not try_mode("autocast", "fused_under_autocast", **how).findings
    assert (
        only_finding(try_mode("autocast", "fused_under_autocast", "scaled", **how), "autocast").input == "w"
    )


def test_an_op_that_raises_on_rounded_steps_gets_bars_from_rounded_inputs(try_mode):
    how = {"dtype": "float32", "x": {"shape": [64, 4], "offset": 30}}
    assert not try_mode("autocast", "validated", **how).findings
    only_finding(try_mode("autocast", "validated", "doubled", **how), "autocast")


@pytest.mark.parametrize(
    ("name", "fault", "when"),
    [("gate", "unpacks-twice", "use_reentrant=False"), ("project", "address", "hooks")],
)
def test_faults_under_checkpointing(try_mode, name, fault, when):
    found = only_finding(try_mode("checkpoint", name, fault), "checkpoint")
    assert found.verdict == "wrong-gradient" and when in found.evidence[0]


def test_a_checkpoint_restores_torchs_generator_alone(try_mode):
    assert is_clean(try_mode("checkpoint", "dropped", pinned=True))
    only_finding(try_mode("checkpoint", "dropped", "private", pinned=True), "checkpoint")


@pytest.mark.parametrize("mode", ["forward", "vmap", "autocast", "compile"])
def test_a_random_op_is_not_blamed(try_mode, mode):
    assert not try_mode(mode, "dropped", pinned=True, stages=["Dynamo"]).findings


@pytest.mark.parametrize("name", ["scale", "cancelling"])  # the second one's backward reuses its buffers
def test_a_right_op_compiles(try_mode, name):
    outcome = try_mode("compile", name, "none")
    assert not outcome.findings and not outcome.notes


@pytest.mark.parametrize(
    ("name", "fault", "said", "advice"),
    [
        ("guarded", "branch", "differs is Dynamo", "is_compiling"),
        ("scale", "raw-backward", "differs is AOTAutograd", "fake tensors"),
        pytest.param("scale", "strides", "registration", "strides", marks=WITH_STRIDES_IN_OPCHECK),
        ("scale", "fixed-shape", "shape [6, 8]", "register_fake"),
    ],
)
def test_faults_under_compile(try_mode, name, fault, said, advice):
    found = only_finding(try_mode("compile", name, fault), "compile")
    assert said in " ".join([found.summary, *found.evidence])
    assert advice in advice_for(found).advice
