"""For each special rule of the derivative check, a small op whose verdict changes without that rule."""

import math

import pytest
import torch
import torch.nn.functional as F

from gradcheck_cli.checks import FIRST_CALL, VALUES_BY_SLOPES
from gradcheck_cli.checks.base import Examination, Scope
from gradcheck_cli.isolation.messages import Assignment, Execution, Point
from gradcheck_cli.ops.flat_op import FlatOp, Slot
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.model import label
from tests.in_process import ThisProcess
from tests.session.modern_ops import with_backward

RIGHT, WRONG, UNSETTLED, EDGE = None, "wrong-gradient/value", "inconclusive", "error/domain"


@pytest.fixture(autouse=True)
def one_thread():
    """As in a worker. Threads that wait for a busy core make a tiny op a hundred times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def verdict(function, inputs, dtype="float64", *, alone=False, projected=False, short_steps=False, seed=0):
    """Each input is a list, or a function that draws it. An op that is `alone` has no float64 run."""

    def factory(asked, device, params, seed):
        if alone and asked != dtype:
            raise NotImplementedError(asked)
        torch.manual_seed(seed)
        drawn = [x() if callable(x) else torch.tensor(x, dtype=torch.float64) for x in inputs]
        tensors = tuple(x.to(getattr(torch, asked)).requires_grad_() for x in drawn)
        return FlatOp(
            lambda *xs: (function(*xs),), tensors, tuple(Slot(f"x{k}", k) for k in range(len(drawn)))
        )

    plan = OpPlan("op", OpSource(), "cpu", only_checks=("gradient",) if projected else None)
    workers = ThisProcess(plan)
    workers.state = WorkerState(Assignment(plan.source, "cpu"), factory=factory)
    point = Point(1, dtype, seed, execution=Execution(short_steps=short_steps))
    exam = Examination(plan, workers, "cpu", "fast", Scope([seed], ()), point)
    with torch.random.fork_rng(devices=[]):
        for check in (*FIRST_CALL, *VALUES_BY_SLOPES):
            exam = exam.after(check.run(exam)) if check.is_due(exam) else exam
    assert not any(found.conditions.get("ours") for found in exam.findings)
    return label(exam.findings[0]) if exam.findings else RIGHT


def normal(*shape, scale=1):
    return lambda: scale * torch.randn(shape, dtype=torch.float64)


def uniform(low, high, size):
    return lambda: torch.rand(size, dtype=torch.float64) * (high - low) + low


def custom(forward, backward):
    """The backward returns a tuple only if there are several inputs."""
    return lambda *xs: with_backward(forward, backward if len(xs) > 1 else lambda *a: (backward(*a),), *xs)


def off_by(factor, function):
    return lambda x, *rest: function(custom(torch.clone, lambda g, _: factor * g)(x), *rest)


def weighted(true, used):
    return custom(lambda x: x * x.new_tensor(true), lambda g, x: g * x.new_tensor(used))


def bias_then_norm(x, bias):
    return F.layer_norm(x + bias, (6,))


def polyline(x):
    left = (64 * x).floor() / 64
    return 10 + left * left + (2 * left + 1 / 64) * (x - left)


def to_every_tie(g, x):
    return g * x.sign() * (x.abs() == x.abs().amax())


def in_numpy_half(x):
    """A cast that the dispatcher does not see."""
    return torch.from_numpy(x.detach().numpy().astype("float16").astype("float64"))


def expm1_ratio(x):
    return (x.exp() - 1) / x


def case(rule, expected, *arguments, **options):
    return pytest.param(expected, arguments, options, id=rule)


LEAKS = custom(lambda x, slack: x.sin() + 0 * slack, lambda g, x, _: (g * x.cos(), g * 3e-9))
ONE_SMALL_WRONG = weighted([1e7, 1, 1, 1], [1e7, 1.1, 1, 1])
SUMS_IN_ITS_DTYPE = custom(lambda x: 600 * x, lambda g, x: sum([g] * 600))
FLOAT32_ALONE = {"dtype": "float32", "alone": True}

WHOLE_JACOBIAN = [
    case("an infinite input has no slope", RIGHT, lambda x: x.softmax(0), [[-math.inf, 0.3, -math.inf, 1]]),
    case("a small entry has its own scale", WRONG, ONE_SMALL_WRONG, [normal(4)]),
    case("a zero backward has the slopes' scale", WRONG, off_by(0, torch.sin), [normal(2)]),
    case("a gradient of mere rounding is zero", RIGHT, bias_then_norm, [normal(6), normal(1)]),
    case("a gradient of mere residue is zero", RIGHT, LEAKS, [normal(3), normal(3)]),
]
PROJECTIONS = [
    case("small gradients", WRONG, ONE_SMALL_WRONG, [normal(4)], projected=True),
    case(
        "rough outputs",
        WRONG,
        custom(torch.log, lambda g, x: g / x.clamp(min=0.003)),
        [uniform(1e-4, 1, 5000)],
        projected=True,
        **FLOAT32_ALONE,
    ),
    case(
        "small gradients beside huge outputs",
        WRONG,
        weighted([1e8, 1], [1e8, 1.01]),
        [normal(20, 2)],
        projected=True,
        **FLOAT32_ALONE,
    ),
    case("their twin", RIGHT, weighted([1e8, 1], [1e8, 1]), [normal(20, 2)], projected=True, **FLOAT32_ALONE),
    case("mere rounding", RIGHT, bias_then_norm, [normal(6), normal(1)], projected=True),
    case("mere residue", RIGHT, LEAKS, [normal(3), normal(3)], projected=True),
    case(
        "a change lost in the last bit is no zero",
        UNSETTLED,
        off_by(0, lambda x: 1 + 1e-3 * x.sin()),
        [normal(6)],
        "bfloat16",
        alone=True,
        projected=True,
    ),
    case(
        "the clearest entry", WRONG, off_by(1.0003, torch.sin), [normal(6)], projected=True, **FLOAT32_ALONE
    ),
]
PROOFS = [
    case("one exact value", WRONG, custom(torch.exp, lambda g, x: g * x.exp() * (x != 0)), [[0, 1, -1]]),
    case("a narrower backward", RIGHT, custom(torch.sin, lambda g, x: g * in_numpy_half(x.cos())), [[0.4]]),
    case("the backward's rounding", RIGHT, bias_then_norm, [normal(2, 6), normal(2, 1)], "bfloat16", seed=1),
    case("a backward in jumps", RIGHT, torch.sigmoid, [uniform(6.5, 7.5, 6)], "float32"),
    case("the output's rounding", RIGHT, torch.tanh, [[0.3, 7, 8, 15, -18]], "float32", short_steps=True),
    case(
        "saturation",
        RIGHT,
        lambda q, k: (q @ k.T).softmax(-1) @ k,
        [normal(2, 3, scale=4), normal(3, 3, scale=4)],
        "float32",
        projected=True,
    ),
    case("stairs of rounding", UNSETTLED, lambda x: (x + 1e6) - 1e6, [normal(1)], **FLOAT32_ALONE),
    case("stairs of a quantiser", WRONG, custom(lambda x: (4 * x).round() / 4, lambda g, x: g), [normal(1)]),
    case("many fine kinks", RIGHT, polyline, [normal(8)], seed=1, **FLOAT32_ALONE),
    case(
        "a change lost in a sum near 1",
        UNSETTLED,
        lambda x: F.cross_entropy(x, torch.tensor([0])),
        [[[7, 0, 0.5]]],
        "bfloat16",
        alone=True,
    ),
]
SUMS = [
    case("a shift", WRONG, custom(torch.amax, lambda g, x: g * (x == x.amax())), [[0, 0, -1]]),
    case("a scaling", WRONG, custom(lambda x: x.abs().amax(), to_every_tie), [[2, -2, 1]]),
    case(
        "two inputs",
        WRONG,
        custom(torch.maximum, lambda g, x, y: (g * (x >= y), g * (y >= x))),
        [[1, 2], [1, 2]],
    ),
    case("saturated terms", RIGHT, lambda x: x.softmax(-1), [normal(2, 5, scale=12)], "float32"),
    case("terms that cancel", RIGHT, bias_then_norm, [normal(2, 6), normal(2, 1)], "bfloat16"),
]
OTHER_INPUTS = [
    case("off a kink", RIGHT, torch.relu, [[0] * 4], projected=True),
    case("off a zero", WRONG, off_by(2, lambda x, y: x.sin() * y), [normal(4), [0] * 4]),
    case("off a zero matrix", WRONG, off_by(2, torch.matmul), [normal(3, 2), [[0] * 3] * 2], projected=True),
    case("that matrix's twin", RIGHT, torch.matmul, [normal(3, 2), [[0] * 3] * 2], projected=True),
    case("into the domain", WRONG, off_by(2, lambda x, y: x.sin() * y**1.5), [normal(4), [0] * 4]),
    case("float64 for 16 bits", WRONG, off_by(1.01, torch.sin), [normal(6)], "bfloat16", projected=True),
    case(
        "float64 for swamped entries",
        WRONG,
        lambda x: weighted([1, 1e-6, 1e-6, 1e-6], [1, 2e-6, 2e-6, 2e-6])(x).sum(),
        [normal(4)],
        "float32",
    ),
    case(
        "float64 only if it is the same backward",
        RIGHT,
        lambda x: off_by(2 if x.dtype == torch.float64 else 1, torch.sin)(x),
        [normal(3)],
        "float16",
    ),
]
LOST_DIGITS = [
    case("in one entry", UNSETTLED, expm1_ratio, [uniform(1e-4, 1e-3, 8)], "float32"),
    case("in a sum", RIGHT, bias_then_norm, [normal(2, 6), normal(2, 1)], "float16"),
    case("not if float64 is wrong too", WRONG, lambda x: x * x.detach().exp(), [normal(4)], "float32"),
    case(
        "not beyond rounding",
        WRONG,
        lambda x: x.sin() + (x if x.dtype == torch.float64 else x.detach()),
        [normal(4)],
        "float32",
    ),
    case("not in a custom backward", WRONG, SUMS_IN_ITS_DTYPE, [normal(2)], "bfloat16"),
]
NOT_FINITE = [
    case("a steep edge", EDGE, torch.acos, [[1, 0.2]]),
    case("a steep edge at zero", EDGE, torch.sqrt, [[0, 1]]),
    case("a slope that overflows", EDGE, torch.reciprocal, [[1e-3, 1]], "float16", alone=True),
    case(
        "a one-hot cotangent",
        "wrong-gradient/non-finite",
        custom(torch.sin, lambda g, x: g * x.cos() * (g / g)),
        [normal(3)],
    ),
]
ARITHMETIC = [
    case(
        "cancellation is no narrow format",
        RIGHT,
        lambda x: F.layer_norm(x, x.shape),
        [uniform(9998, 10002, 8)],
        "float32",
        projected=True,
    ),
    case("a cast cotangent", RIGHT, custom(lambda x: x / 3, lambda g, x: (g.half() / 3).double()), [[0.4]]),
    case(
        "a mask is no large number",
        RIGHT,
        lambda x: x.masked_fill(torch.arange(6) < 2, -3e38).softmax(0),
        [normal(6)],
        "bfloat16",
    ),
]


@pytest.mark.parametrize(
    ("expected", "arguments", "options"),
    WHOLE_JACOBIAN + PROJECTIONS + PROOFS + SUMS + OTHER_INPUTS + LOST_DIGITS + NOT_FINITE + ARITHMETIC,
)
def test_the_case_that_a_rule_decides(expected, arguments, options):
    assert verdict(*arguments, **options) == expected
