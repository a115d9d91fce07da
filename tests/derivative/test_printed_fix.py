"""A fix that is reported as run passes as it is printed."""

import pytest
import torch

from tests.derivative import ops


def test_the_printed_pin_covers_the_generators_that_the_op_uses(diagnosed):
    fix = diagnosed("numpy_noise").fix
    assert fix.passed == fix.tried >= 3
    inputs = (torch.linspace(-1, 1, 3, dtype=torch.float64, requires_grad=True),)
    names = {"torch": torch, "gradcheck": torch.autograd.gradcheck, "fn": ops.numpy_noise, "inputs": inputs}
    exec(fix.call, names)
    with pytest.raises(RuntimeError, match="Jacobian mismatch"):
        exec(fix.call.replace("numpy.random.seed(0)", ""), names)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("own_noise", {}),
        ("in_place", {"dtypes": ["float32"], "allow": ["in-place"]}),
        ("Checkpointed", {"dtypes": ["float32"]}),
    ],
)
def test_no_call_is_offered_where_stock_cannot_pass(diagnosed, name, keys):
    result = diagnosed(name, [2], **keys)
    assert result.defect is False
    assert (result.fix.call, result.fix.settings, result.fix.tried) == (None, None, 0)
