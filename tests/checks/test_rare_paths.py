"""Rules that decide a verdict, and that few real ops meet."""

import itertools

import pytest
import torch

from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.contract.data import CheckContract
from gradcheck_cli.checks.contract.judge import breaches
from gradcheck_cli.checks.contract.probes import check_contract
from gradcheck_cli.checks.failures import diagnose_failure
from gradcheck_cli.checks.stock.data import Masking
from gradcheck_cli.checks.stock.masking import diagnose_masking
from gradcheck_cli.isolation.messages import Assignment, Failure, Point
from gradcheck_cli.numerics.rerounding import backward_rounding
from gradcheck_cli.ops.flat_op import FlatOp, Slot
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import OpPlan, OpSource, Setting
from gradcheck_cli.results.model import label
from gradcheck_cli.rounding.formats import FLOAT64
from tests.numerics.test_engine import assert_as_stock, worker_for

POINT = Point(1, "float64", 0).executed(threaded=False)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("reads_as_dense", [False, True])
def test_the_layout_of_a_constant_is_tried_in_any_dtype(dtype, reads_as_dense):
    def op(x, mask):
        return (x * (mask.as_strided((6,), (1,)) if reads_as_dense else mask).double(),)

    tensors = torch.linspace(1, 2, 6).double().requires_grad_(), torch.tensor([1, 1, 0, 1, 0, 0.0]).to(dtype)
    flat = FlatOp(op, tensors, (Slot("x", 0), Slot("mask", 1)))
    trials = check_contract(
        WorkerState(Assignment(OpSource(), "cpu"), factory=lambda *_: flat), CheckContract(POINT)
    )
    assert [each.relaid.name for each in breaches(trials, POINT, FLOAT64, 1e-5)] == ["mask"] * reads_as_dense


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_noise_of_a_complex32_result_is_measured():
    values = torch.tensor([1.0, 2.0])
    (noise,) = backward_rounding([values.chalf()], lambda factor: [(1.25 * factor * values).chalf()])
    assert noise.size == pytest.approx(0.5, rel=0.01)


def test_the_engine_calls_a_backward_not_reentrant_where_stock_does():
    backwards = itertools.count()

    def op(x, w):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda grad: None if grad is None else grad * (1 + 1e-9 * next(backwards)))
        return (y,)

    outcomes = assert_as_stock(worker_for(op), POINT, (Setting(), Setting(nondet_tol=1e-6)))
    assert outcomes == ["not-reentrant", "pass"]


@pytest.mark.parametrize(
    ("unstored", "mends", "expected"),
    [("other", True, ["inconclusive"]), ("as-stored", True, ["precision/sparse"]), ("as-stored", False, [])],
)
def test_masked_explains_a_failure_only_if_one_of_its_values_fits(unstored, mends, expected):
    exam = Examination(OpPlan("op", OpSource()), None, "cpu", "fast", Scope([0], ()), POINT)
    exam = exam.after(Outcome(facts=[Masking(POINT, unstored, mends)]))
    assert list(map(label, diagnose_masking(exam))) == expected


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (Failure("killed", "forward", ""), "error/out-of-memory"),
        (Failure("exception", "forward", "", "TorchChanged"), "inconclusive"),
        (Failure("signal", "load", "", "SIGSEGV"), "error/build"),
        (Failure("signal", "forward", "", "SIGSEGV"), "memory/crash"),
        (Failure("exception", "backward", "no autograd formula", "RuntimeError"), "wrong-gradient/contract"),
    ],
)
def test_whose_fault_a_failure_is(failure, expected):
    assert label(diagnose_failure(failure, Point(2, "float64", 0))) == expected
