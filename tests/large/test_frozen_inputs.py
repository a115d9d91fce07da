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


@pytest.mark.parametrize(("offset", "width"), [(20, 64), (60, 16)])
def test_strong_cancellation_in_a_constant_is_not_blamed_and_hides_no_factor(plan_of, offset, width):
    inputs = {"x": {"shape": [64, width], "offset": offset, "requires_grad": False}, "w": {"shape": [width]}}
    result = diagnosis(plan_of, "centred", "centred_plain", None, inputs)
    assert result.verdict == "inconclusive" and "let it require grad" in result.findings[0].evidence[0]
    assert diagnosis(plan_of, "centred", "centred_plain", "factor", inputs).verdict == "wrong-output"
    inputs["x"]["requires_grad"] = True
    assert diagnosis(plan_of, "centred", "centred_plain", None, inputs).verdict == "pass"


@pytest.mark.parametrize(
    ("target", "plain", "low", "high"),
    [
        ("rotated", "rotated_plain", 0.1, 1),
        ("rotated", "turned_plain", 0.1, 1),
        ("sloped", "sloped_plain", 0.1, 0.6),
        ("decayed", "decayed_plain", 0.98, 0.995),
    ],
)
@pytest.mark.parametrize(("fault", "verdict"), [(None, "pass"), ("planted", "wrong-output")])
def test_a_16_bit_constant_excuses_no_narrow_angle_or_bias_and_no_slip(
    plan_of, target, plain, low, high, fault, verdict
):
    inputs = {
        "x": {"shape": [256, 16]},
        "table": {"shape": [16], "low": low, "high": high, "requires_grad": False},
    }
    assert diagnosis(plan_of, target, plain, fault, inputs).verdict == verdict
