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
