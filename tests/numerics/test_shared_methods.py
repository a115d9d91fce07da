"""The one way each to measure rounding noise and a directional derivative, and the shortcuts for speed."""

import math
from dataclasses import replace

import pytest
import torch

from gradcheck_cli.checks.repeatability.data import Trace
from gradcheck_cli.checks.repeatability.probes.repeat import _Repeater, trace
from gradcheck_cli.checks.stock.data import RunStock
from gradcheck_cli.checks.stock.probes.trial import run_stock
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics import excerpt, kept
from gradcheck_cli.numerics.directional import change_per_step
from gradcheck_cli.numerics.loop import Loop
from gradcheck_cli.numerics.noise import NoiseSource
from gradcheck_cli.numerics.rerounding import backward_rounding
from gradcheck_cli.plans import cost
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding.formats import FLOAT64
from tests.numerics.test_engine import OPS, SlightlyOff, assert_as_stock, worker_for
from tests.numerics.test_slopes import vector_op_of

POINT = Point(1, "float64", 0).executed(threaded=False)
X = torch.linspace(0.3, 2.9, 5000, dtype=torch.float64)


def test_a_smooth_change_is_exact_and_a_kink_stays_inside_its_roughness():
    x, step = torch.tensor([1.0, 0.0, 0.0, 0.0], dtype=torch.float64), 1e-3

    def f(x):
        return torch.stack([x[0].sin(), x[1].relu(), x[2].sign(), x[3].sqrt()])

    change = change_per_step(lambda k: f(x + k * step) - f(x))
    assert change.value[0] / step == pytest.approx(math.cos(1), abs=1e-11) and change.roughness[0] < 1e-9
    assert all(abs(change.value[1] - side) <= change.roughness[1] for side in (0, step))
    assert change.value[2] <= change.roughness[2] and change.roughness[3] == math.inf


def test_rerounding_shows_cancellation_and_ignores_overflow():
    terms = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))

    def backward(factor):
        cancelled = (factor * terms).sum(0) - (factor * terms).flip(0).cumsum(0)[-1]
        return [factor * terms, cancelled, factor * torch.tensor([6e4, 1.0]).half(), None]

    sound, cancelled, overflowing, absent = backward_rounding(backward(1.0), backward, tries=3)
    assert sound.relative < 1e-6 and cancelled.relative > 0.1
    assert overflowing.relative < 1e-2 and absent.size == 0


@pytest.mark.parametrize("size", [3, len(X)])
@pytest.mark.parametrize("inner", [torch.float64, torch.float32, torch.bfloat16])
def test_the_quick_bound_misses_no_narrow_term_beside_an_exact_one(inner, size):
    source = NoiseSource.forward(vector_op_of(lambda x: x + x.to(inner).sin().double(), X[:size]))
    assert source.is_surely_within(FLOAT64) == (inner == torch.float64)


def test_a_pinned_random_op_is_batched_with_the_numbers_of_plain_calls(monkeypatch):
    monkeypatch.setattr(kept, "has_compiled", lambda: False)
    worker = worker_for(lambda x, w: (torch.dropout(x * w.T, 0.5, True),))
    jacobians = kept.cached_jacobians(worker, POINT.wrapped(pinned=True).executed(batching="vmap"))
    assert jacobians.batched
    plain = Loop(jacobians.vector_op).rows(torch.arange(12)).T
    torch.testing.assert_close((jacobians.central(1e-6), jacobians.analytic), (plain, plain))


@pytest.mark.parametrize(
    ("function", "outcome", "is_short"),
    [
        (lambda x, w: torch.dropout(x, 0.5, True), "mismatch", True),
        (lambda x, w: x + 0 * torch.rand(()), "pass", False),
        (lambda x, w: x + w.T.detach(), "mismatch", False),
    ],
)
def test_a_slice_of_a_trial_can_fail_it_but_not_pass_it(function, outcome, is_short):
    calls = []
    worker = worker_for(lambda x, w: (calls.append(1) or function(x, w),))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert run_stock(worker, RunStock(POINT, Setting(), slice_first=True)).outcome == outcome
    assert (len(calls) < 24) == is_short


@pytest.mark.parametrize("first_factor", [1, 2])
def test_a_trace_holds_the_very_first_call(first_factor):
    factors = iter([first_factor])
    first, _, again = trace(worker_for(lambda x, w: (x.sin() * next(factors, 1),)), Trace(POINT, "ABA"))
    assert (first == again) == (first_factor == 1)


@pytest.mark.parametrize("factor", [0.5, 1.0, 1.5])
def test_one_stray_call_shows_among_hundreds(factor):
    calls, threads = iter(range(10**4)), torch.get_num_threads()
    repeater = _Repeater(worker_for(lambda x, w: (x * (factor if next(calls) == 300 else 1),)), POINT)
    torch.set_num_threads(threads)
    spread = repeater.repeated(0, persist=True)
    assert (spread is not None and spread.is_gross) == (factor != 1)


@pytest.mark.parametrize("order", [1, 2])
def test_a_custom_function_is_batched_only_where_its_backward_plays_no_part(monkeypatch, order):
    monkeypatch.setattr(kept, "has_compiled", lambda: False)
    original, point = vars(torch.autograd.Function)["apply"], replace(POINT, order=order)
    jacobians = kept.cached_jacobians(worker_for(OPS["slightly off"]), point.executed(batching="vmap"))
    assert (jacobians.forward.evaluator is not jacobians.plain) == (order == 1)
    assert vars(torch.autograd.Function)["apply"] is original


def test_blocks_from_a_batch_that_rounds_otherwise_give_stocks_outcomes(monkeypatch):
    def rounds_otherwise(x, w):
        y = SlightlyOff.apply(x) @ w
        return (y * (1 + 2e-15) if torch._C._functorch.is_batchedtensor(y) else y,)

    monkeypatch.setattr(kept, "has_compiled", lambda: False)
    monkeypatch.setattr(cost, "_MOST_WHOLE_ENTRIES", 0)
    monkeypatch.setattr(excerpt, "_TYPICAL_ELEMENTS", 1)
    worker, settings = worker_for(rounds_otherwise), tuple(Setting(1e-6, 1e-5 * 3**k, 1e-4) for k in range(9))
    outcomes = assert_as_stock(worker, POINT.executed(batching="vmap"), settings)
    assert worker.kept["jacobians"].forward.slack and set(outcomes) == {"mismatch", "pass"}
