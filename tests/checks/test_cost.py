"""How much work each size of op gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_cli.checks.stock.fix import seeds_called_for
from gradcheck_cli.plans.cost import Cost
from gradcheck_cli.results.model import Trial


@pytest.mark.parametrize(
    ("inputs", "outputs", "method", "steps_all"),
    [
        (0, 0, "whole", True),
        (5_258, 608, "whole", True),
        (5_632, 5_120, "blocks", True),
        (8_000, 1, "blocks", True),
        (48_000, 1, "blocks", False),
        (10, 70_000, "projections", False),
        (9_000, 9_000, "projections", False),
    ],
)
def test_the_method_follows_the_size(inputs, outputs, method, steps_all):
    cost = Cost(inputs, outputs)
    assert (cost.method, cost.stepped == inputs) == (method, steps_all)


def test_a_gpu_steps_every_input_of_any_trial():
    assert Cost(65_000, 1, on_gpu=True).stepped == 65_000


@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_the_matrices_of_all_workers_together_fit_a_gigabyte(inputs, outputs):
    cost = Cost(inputs, outputs)
    held = 0 if cost.method == "projections" else 8 * cost.entries
    assert 0 <= cost.most_workers() * held <= 2**30
    stocks = cost.most_workers(for_stock=True)
    assert not cost.stock_fits or stocks == 1 or stocks * 7 * held <= 2**30
    assert cost.stepped * (inputs + outputs) <= 2**27


def trials(failed, tried, eps=1e-6):
    outcomes = ["mismatch"] * failed + ["pass"] * (tried - failed)
    return [Trial("gradcheck", "float32", eps, 1e-5, 1e-3, 0, k, {}, end) for k, end in enumerate(outcomes)]


@pytest.mark.parametrize(
    ("failed", "tried", "seeds"), [(10, 10, 3), (1, 1, 5), (11, 20, 6), (1, 10, 26), (1, 20, 49)]
)
def test_a_rarer_failure_calls_for_more_fresh_seeds(failed, tried, seeds):
    assert seeds_called_for(trials(failed, tried)) == seeds


def test_the_rarest_failure_of_a_sweep_sizes_the_fix():
    assert seeds_called_for(trials(10, 10) + trials(1, 10, eps=1e-3) + trials(0, 10, eps=0.1)) == 26
