"""The engine's outcomes are stock gradcheck's."""

import functools
import random

import pytest
import torch

from gradcheck_cli.checks.stock.data import JudgeTrials, RunStock, TryCudaGraph
from gradcheck_cli.checks.stock.probes.engine import judge_trials, try_cuda_graph
from gradcheck_cli.checks.stock.probes.trial import run_stock
from gradcheck_cli.isolation import messages
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics import excerpt, kept
from gradcheck_cli.numerics import jacobians as jacobians_module
from gradcheck_cli.numerics.graphs import GraphBatches, Graphs
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.numerics.loop import Loop
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.bundled import open_kernel
from gradcheck_cli.ops.flat_op import FlatOp, Slot
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans import cost
from gradcheck_cli.plans.plan import OpSource, Setting
from gradcheck_cli.results.model import ORDERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class SlightlyOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return 1.002 * g * ctx.saved_tensors[0].cos().conj()


OPS = {
    "product": lambda x, w: ((x @ w).tanh(),),
    "two outputs": lambda x, w: (x.abs().sum(0), (w * w).cumsum(0)),
    "unused input": lambda x, w: (x.sin(),),
    "slightly off": lambda x, w: (SlightlyOff.apply(x) @ w,),
    "constant output": lambda x, w: (x.detach() * 2, w.exp()),
    "branches": lambda x, w: (x * w.sum() if float(x.detach().real.sum()) > 0 else x - w.sum(),),
}


Point = functools.partial(messages.Point, execution=messages.Execution(batching="vmap"))


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    """An earlier test's torch.compile would turn vmap off."""
    monkeypatch.setattr(kept, "has_compiled", lambda: False)


def worker_for(function, device="cpu"):
    def factory(dtype, device, params, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = (4, 3), (3, 4)
        drawn = [torch.randn(shape, dtype=getattr(torch, dtype), generator=generator) for shape in shapes]
        return FlatOp(
            function, tuple(t.to(device).requires_grad_() for t in drawn), (Slot("x", 0), Slot("w", 1))
        )

    return WorkerState(Assignment(OpSource(), device), factory=factory)


def assert_as_stock(worker, point, tolerances):
    judged = judge_trials(worker, JudgeTrials(point, tolerances))
    for setting, result in zip(tolerances, judged, strict=True):
        assert result is None or result.outcome == run_stock(worker, RunStock(point, setting)).outcome, (
            setting
        )
    return [result and result.outcome for result in judged]


def drawn_cases(count):
    """Hypothesis mixes in constants from whichever modules are loaded, so its draws change with the run."""
    draw = random.Random(0)
    for _ in range(count):
        yield (
            draw.choice(sorted(OPS)),
            draw.choice(["gradcheck", "gradgradcheck"]),
            draw.choice(["float64", "float32", "bfloat16", "complex128", "complex64"]),
            draw.randrange(1000),
            10 ** draw.uniform(-7, -1),
            [(10 ** draw.uniform(-9, 0), 10 ** draw.uniform(-5, -1)) for _ in range(draw.randint(1, 3))],
        )


@pytest.mark.parametrize(("name", "check", "dtype", "seed", "eps", "tolerances"), list(drawn_cases(80)))
def test_any_outcome_is_the_one_that_stock_gives(name, check, dtype, seed, eps, tolerances):
    point = Point(ORDERS[check], dtype, seed).executed(threaded=False)
    assert_as_stock(worker_for(OPS[name]), point, tuple(Setting(eps, *pair) for pair in tolerances))


@pytest.fixture
def in_blocks(monkeypatch):
    """Makes these small ops take the path of large ones, a few rows at a time."""
    monkeypatch.setattr(cost, "_MOST_WHOLE_ENTRIES", 0)
    for module in (excerpt, jacobians_module):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 50)
    monkeypatch.setattr(excerpt, "_TYPICAL_ELEMENTS", 1)


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64"])
@pytest.mark.parametrize("name", sorted(OPS))
def test_blocks_give_stocks_outcomes_too(in_blocks, name, dtype):
    tolerances = tuple(Setting(1e-3, 1e-7 * 3**k, rtol) for k in range(11) for rtol in (1e-5, 1e-3))
    worker = worker_for(OPS[name])
    outcomes = assert_as_stock(worker, Point(1, dtype, 0).executed(threaded=False), tolerances)
    jacobians = worker.kept["jacobians"]
    # On some processors a batched backward rounds differently, and a limit that near is left to stock.
    close_calls = len(tolerances) // 3 if jacobians.backward.slack else 0
    assert outcomes.count(None) <= close_calls
    assert len(jacobians.excerpt(1e-3).coordinates) < jacobians.cost.inputs


def test_a_sample_of_the_inputs_can_fail_a_trial_but_not_pass_it(in_blocks, monkeypatch):
    monkeypatch.setattr(cost, "_MOST_TRIAL_WORK", 2 * 40 * 10)
    request = JudgeTrials(Point(1, "float64", 0), (Setting(), Setting(rtol=0.1, atol=0.1)))
    strict, loose = judge_trials(worker_for(OPS["slightly off"]), request)
    assert (strict.outcome, loose.outcome) == ("mismatch", "too-large")
    assert "10 of 24 inputs" in loose.detail


@pytest.mark.parametrize("name", ["product", "slightly off"])
def test_the_turn_from_mismatch_to_pass_comes_where_stocks_does(name):
    tolerances = tuple(Setting(1e-3, 2e-5 * 1.4**step, 1e-4) for step in range(20))
    outcomes = assert_as_stock(worker_for(OPS[name]), Point(1, "float32", 0), tolerances)
    assert (outcomes[0], outcomes[-1]) == ("mismatch", "pass")
    assert outcomes.count(None) <= 2


def test_vmap_is_used_only_where_it_agrees_with_plain_calls():
    def differs_in_a_batch(x, w):
        return ((x @ w) * (1.01 if torch._C._functorch.is_batchedtensor(x) else 1.0),)

    point = Point(1, "float64", 0)
    assert isinstance(cached_jacobians(worker_for(OPS["product"]), point).forward.evaluator, Vectorized)
    jacobians = cached_jacobians(worker_for(differs_in_a_batch), point)
    assert jacobians.forward.evaluator is jacobians.plain


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
@pytest.mark.parametrize("kernel", ["conv", "correlation"])
def test_one_graph_serves_every_seed_with_stocks_outcomes(kernel, check):
    worker = WorkerState(Assignment(OpSource(), "cuda"), factory=open_kernel(kernel, None))
    assert try_cuda_graph(worker, TryCudaGraph(Point(ORDERS[check], "float32", 0)))
    tolerances = tuple(Setting(1e-3, atol, 1e-4) for atol in (1e-6, 2e-4, 0.1))
    graphs = set()
    for seed in range(2):
        outcomes = assert_as_stock(
            worker, Point(ORDERS[check], "float32", seed).executed(batching="graph"), tolerances
        )
        assert (outcomes[0], outcomes[-1]) == ("mismatch", "pass")
        assert isinstance(worker.kept["jacobians"].forward.evaluator, GraphBatches)
        graphs.update(worker.kept["graphs"].values())
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_kernel_on_the_default_stream_is_not_replayed():
    class OnDefaultStream(SlightlyOff):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            result = torch.empty_like(x)
            with torch.cuda.stream(torch.cuda.default_stream()):
                return torch.sin(x, out=result)

    request = TryCudaGraph(Point(1, "float64", 0).unbatched())  # as for a kernel, which vmap cannot take
    assert try_cuda_graph(worker_for(lambda x, w: (SlightlyOff.apply(x) @ w,), "cuda"), request)
    assert not try_cuda_graph(worker_for(lambda x, w: (OnDefaultStream.apply(x) @ w,), "cuda"), request)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64], ids=str)
def test_plain_calls_move_the_right_number_in_any_layout(device, dtype):
    storage = torch.arange(40, device=device).to(dtype)
    tensors = storage[3:27].view(4, 6).T[::2], storage[5].clone(), storage[:0].clone()
    flat = FlatOp(
        lambda *xs: (torch.cat([x.flatten() for x in xs]),),
        tuple(tensor.detach().requires_grad_() for tensor in tensors),
        tuple(Slot(name, index) for index, name in enumerate(["strided", "scalar", "empty"])),
    )
    vector_op = VectorOp(OpUnderTest(flat, Pulse()))
    everything, identity = torch.arange(len(vector_op.x), device=device), torch.eye(len(vector_op.x))
    shifted = Loop(vector_op).shifted(everything, vector_op.x + 2)
    assert torch.equal((shifted - vector_op.x).cpu(), 2 * identity.double())
    assert torch.equal(Loop(vector_op).rows(everything).float().cpu(), identity)
    assert torch.equal(vector_op.values(vector_op.x + 2), vector_op.x + 2)
    assert [(t.stride(), t.storage_offset(), t.is_leaf) for t in vector_op.tensors_at(vector_op.x)] == [
        (t.stride(), t.storage_offset(), True) for t in tensors
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [40, 700, 2100])
def test_a_replay_of_any_batch_size_equals_plain_calls(size):
    x = torch.linspace(-1, 1, size, device="cuda", requires_grad=True)
    vector_op = VectorOp(
        OpUnderTest(FlatOp(lambda x: (SlightlyOff.apply(x),), (x,), (Slot("x", 0),)), Pulse())
    )
    cuda_graph, some = (
        GraphBatches(Graphs(vector_op), vector_op),
        torch.arange(size - 1, 0, -7, device="cuda"),
    )
    values = vector_op.x[some] / 3
    assert torch.equal(cuda_graph.shifted(some, values), Loop(vector_op).shifted(some, values))
    assert torch.equal(cuda_graph.rows(some), Loop(vector_op).rows(some))
