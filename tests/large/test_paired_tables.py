import pytest
import torch

from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.variations import resized_tensor
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.session.investigation import investigate
from tests.in_process import ThisProcess
from tests.large.conftest import OPS


@pytest.mark.parametrize(
    ("fault", "case"), [(False, None), ("long", "size:3=65,8=2"), ("wide", "size:8=42,3=1")]
)
def test_a_table_of_angles_is_explored_at_even_widths(plan_of, fault, case):
    names = {"reference": f"{OPS}:rope_plain", "factory": f"{OPS}:rope_inputs", "params": {"fault": fault}}
    plan = plan_of(checks=["reference"], dtypes=["float32"], explore=True, **names, target="rope")
    result = investigate(plan, ThisProcess(plan), "cpu")
    assert result.verdict == ("wrong-output" if case else "pass")
    assert not case or result.findings[0].params[CASE] == case


def test_pairs_stay_pairs():
    angles = torch.tensor([0.1, 0.2, 0.3])
    assert torch.equal(resized_tensor(angles.repeat(2), [(6, 4, None)]), angles[:2].repeat(2))
    longer = resized_tensor(angles.repeat_interleave(2), [(6, 20, None)])
    assert len(longer) == 20 and torch.equal(longer[::2], longer[1::2])
    with pytest.raises(SetupError, match="twice"):
        resized_tensor(angles.repeat(2), [(6, 7, None)])


@pytest.mark.parametrize("values", [[1.0, 1.0, 0.0, 0.0], [[1.0] * 4, [2.0] * 4, [3.0] * 4]])
def test_a_mask_or_a_constant_row_takes_any_length(values):
    assert resized_tensor(torch.tensor(values), [(4, 7, None)]).shape[-1] == 7
