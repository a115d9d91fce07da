import pytest

from gradcheck_cli.session.investigation import investigate
from tests.in_process import ThisProcess
from tests.large.conftest import OPS


@pytest.mark.parametrize(("fault", "verdict"), [(None, "pass"), ("factor", "wrong-output")])
@pytest.mark.parametrize(
    ("x", "keys"), [({"offset": 5}, {"case": "frozen:x"}), ({"offset": 3, "requires_grad": False}, {})]
)
def test_a_kernel_may_compute_on_a_frozen_input_in_its_own_dtype(plan_of, x, keys, fault, verdict):
    inputs = {"x": {"shape": [64, 64], **x}, "w": {"shape": [64]}}
    how = {"dtypes": ["bfloat16"], "checks": ["reference"], "reference": f"{OPS}:centred_plain"}
    plan = plan_of("centred", fault, inputs, **how, **keys)
    assert investigate(plan, ThisProcess(plan), "cpu").verdict == verdict


def diagnosis(plan_of, target, plain, fault, inputs):
    how = {"dtypes": ["bfloat16"], "checks": ["reference"], "reference": f"{OPS}:{plain}"}
    plan = plan_of(target, fault, inputs, **how)
    return investigate(plan, ThisProcess(plan), "cpu")


@pytest.mark.parametrize("offset", [20, 60])
def test_strong_cancellation_in_a_constant_is_not_blamed_and_hides_no_factor(plan_of, offset):
    inputs = {"x": {"shape": [64, 64], "offset": offset, "requires_grad": False}, "w": {"shape": [64]}}
    result = diagnosis(plan_of, "centred", "centred_plain", None, inputs)
    assert result.verdict == "inconclusive" and "let it require grad" in result.findings[0].evidence[0]
    assert diagnosis(plan_of, "centred", "centred_plain", "factor", inputs).verdict == "wrong-output"
    inputs["x"]["requires_grad"] = True
    assert diagnosis(plan_of, "centred", "centred_plain", None, inputs).verdict == "pass"


@pytest.mark.parametrize("plain", ["rotated_plain", "turned_plain"])
@pytest.mark.parametrize(("fault", "verdict"), [(None, "pass"), ("narrow", "wrong-output")])
def test_angles_from_a_16_bit_constant_must_be_kept_in_float32(plan_of, plain, fault, verdict):
    frequencies = {"shape": [16], "low": 0.1, "high": 1, "requires_grad": False}
    inputs = {"x": {"shape": [256, 16]}, "frequencies": frequencies}
    assert diagnosis(plan_of, "rotated", plain, fault, inputs).verdict == verdict
