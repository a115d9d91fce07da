"""Differences between repeats that show only now and then."""

import itertools

import pytest
import torch

from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.facts import Arithmetic, Confirmed, Unexplained, WiderForward
from gradcheck_cli.checks.repeatability.check import VARYING_TRIALS
from gradcheck_cli.checks.repeatability.data import Repeat
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.model import Trial, label
from gradcheck_cli.rounding.formats import FLOAT64
from tests.in_process import ThisProcess
from tests.numerics.test_engine import worker_for

POINT, PLAN = Point(1, "float64", 0), OpPlan("op", OpSource(), "cpu")


@pytest.fixture
def workers_for():
    def workers_for(function):
        workers = ThisProcess(PLAN)
        workers.state = worker_for(function)
        return workers

    threads = torch.get_num_threads()
    yield workers_for
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("struck", "is_state"), [(3, False), (9, False), (10, True)])
def test_a_race_that_strikes_a_few_times_in_a_row_is_not_state(workers_for, struck, is_state):
    forwards, strikes = [], iter([2] * struck)

    def op(x, w):
        forwards.append(y := x.sin())
        y.register_hook(lambda grad: grad if forwards[-1] is y else grad * next(strikes, 1))
        return (y,)

    repeats = workers_for(op).ask(Repeat(POINT, 3))
    assert (bool(repeats.interleaved), bool(repeats.pinned)) == (is_state, not is_state)


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(1, "inconclusive"), (1 + 2**-51, "nondeterminism/reordering"), (2, "nondeterminism/race")],
)
def test_a_trial_that_was_not_reentrant_gets_many_more_repeats(workers_for, factor, expected):
    backwards = itertools.count()

    def op(x, w):
        y = x.sin()
        y.register_hook(lambda grad: grad * (factor if next(backwards) == 200 else 1))
        return (y,)

    trial = Trial("gradcheck", "float64", 1e-6, 1e-5, 1e-3, 0.0, 0, {}, "not-reentrant")
    known = Outcome(facts=[WiderForward(Arithmetic(FLOAT64), None, False), Confirmed(), Unexplained([trial])])
    exam = Examination(PLAN, workers_for(op), "cpu", "fast", Scope([0], ()), POINT).after(known)
    assert list(map(label, VARYING_TRIALS.run(exam).findings)) == [expected]
