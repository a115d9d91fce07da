import math

import pytest
import torch

from gradcheck_cli.numerics import closeness
from gradcheck_cli.numerics.closeness import difference_between, equal_up_to_rounding
from gradcheck_cli.rounding.formats import BFLOAT16


def test_one_lost_update_does_not_drown_among_entries_that_agree(monkeypatch):
    monkeypatch.setattr(closeness, "NUMBERS_AT_ONCE", 1000)
    first, second = torch.ones(100, 100), torch.ones(100, 100)
    second[42, 7] = 0.999
    assert difference_between(first, second) == pytest.approx((1e-3, 1.0, 4207), rel=1e-3)
    assert not equal_up_to_rounding([first], [second]) and equal_up_to_rounding([first], [second], BFLOAT16)
    assert equal_up_to_rounding([first], [first + 1e-6])


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0], True),
        ([math.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [1.0], False),
        ([10**6], [10**6 + 1], False),
        ([1j], [1j + 1e-7], True),
        ([], [], True),
    ],
)
def test_odd_results(first, second, equal):
    assert equal_up_to_rounding([torch.tensor(first)], [torch.tensor(second)]) == equal
