"""The engine's outcomes are stock gradcheck's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_cli.evidence.base import Assignment, Point
from gradcheck_cli.evidence.trials import JudgeTrials, RunStock, TryReplay
from gradcheck_cli.numerics.graphs import Graphs, Replayed
from gradcheck_cli.numerics.loop import Loop
from gradcheck_cli.numerics.surface import Surface
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.bundled import open_kernel
from gradcheck_cli.ops.case import Case, Slot
from gradcheck_cli.ops.subject import Subject
from gradcheck_cli.plan import Setting, Source
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.engine import judge_trials
from gradcheck_cli.probes.measured import measured, try_replay
from gradcheck_cli.probes.stock import run_stock
from gradcheck_cli.pulse import Pulse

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


def bench_for(function, device="cpu"):
    def factory(dtype, device, params, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = (4, 3), (3, 4)
        drawn = [torch.randn(shape, dtype=getattr(torch, dtype), generator=generator) for shape in shapes]
        return Case(
            function, tuple(t.to(device).requires_grad_() for t in drawn), (Slot("x", 0), Slot("w", 1))
        )

    return Bench(Assignment(Source(), device), factory=factory)


def assert_as_stock(bench, point, tolerances):
    judged = judge_trials(bench, JudgeTrials(point, tolerances))
    for setting, result in zip(tolerances, judged, strict=True):
        assert result is None or result.outcome == run_stock(bench, RunStock(point, setting)).outcome, setting
    return [result and result.outcome for result in judged]


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


@settings(max_examples=120)
@given(
    name=st.sampled_from(sorted(OPS)),
    check=st.sampled_from(["gradcheck", "gradgradcheck"]),
    dtype=st.sampled_from(["float64", "float32", "bfloat16", "complex128", "complex64"]),
    seed=st.integers(0, 1000),
    eps=powers(-7, -1),
    tolerances=st.lists(st.tuples(powers(-9, 0), powers(-5, -1)), min_size=1, max_size=3),
)
def test_any_outcome_is_the_one_that_stock_gives(name, check, dtype, seed, eps, tolerances):
    point = Point(check, dtype, seed, threaded=False)
    assert_as_stock(bench_for(OPS[name]), point, tuple(Setting(eps, *pair) for pair in tolerances))


@pytest.mark.parametrize("name", ["product", "slightly off"])
def test_the_turn_from_mismatch_to_pass_comes_where_stocks_does(name):
    tolerances = tuple(Setting(1e-3, 2e-5 * 1.4**step, 1e-4) for step in range(20))
    outcomes = assert_as_stock(bench_for(OPS[name]), Point("gradcheck", "float32", 0), tolerances)
    assert (outcomes[0], outcomes[-1]) == ("mismatch", "pass")
    assert outcomes.count(None) <= 2


def test_vmap_is_used_only_where_it_agrees_with_plain_calls():
    def differs_in_a_batch(x, w):
        return ((x @ w) * (1.01 if torch._C._functorch.is_batchedtensor(x) else 1.0),)

    point = Point("gradcheck", "float64", 0)
    assert isinstance(measured(bench_for(OPS["product"]), point, batched=True).forward.evaluator, Vectorized)
    jacobians = measured(bench_for(differs_in_a_batch), point, batched=True)
    assert jacobians.forward.evaluator is jacobians.plain


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
@pytest.mark.parametrize("kernel", ["conv", "correlation"])
def test_one_graph_serves_every_seed_with_stocks_outcomes(kernel, check):
    bench = Bench(Assignment(Source(), "cuda"), factory=open_kernel(kernel, None))
    assert try_replay(bench, TryReplay(Point(check, "float32", 0)))
    tolerances = tuple(Setting(1e-3, atol, 1e-4) for atol in (1e-6, 2e-4, 0.1))
    graphs = set()
    for seed in range(2):
        outcomes = assert_as_stock(bench, Point(check, "float32", seed, replayed=True), tolerances)
        assert (outcomes[0], outcomes[-1]) == ("mismatch", "pass")
        assert isinstance(bench.kept["jacobians"].forward.evaluator, Replayed)
        graphs.update(bench.kept["graphs"].values())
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

    request = TryReplay(Point("gradcheck", "float64", 0))
    assert try_replay(bench_for(lambda x, w: (SlightlyOff.apply(x) @ w,), "cuda"), request)
    assert not try_replay(bench_for(lambda x, w: (OnDefaultStream.apply(x) @ w,), "cuda"), request)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64], ids=str)
def test_plain_calls_move_the_right_number_in_any_layout(device, dtype):
    storage = torch.arange(40, device=device).to(dtype)
    tensors = storage[3:27].view(4, 6).T[::2], storage[5].clone(), storage[:0].clone()
    case = Case(
        lambda *xs: (torch.cat([x.flatten() for x in xs]),),
        tuple(tensor.detach().requires_grad_() for tensor in tensors),
        tuple(Slot(name, index) for index, name in enumerate(["strided", "scalar", "empty"])),
    )
    surface = Surface(Subject(case, Pulse()))
    everything, identity = torch.arange(len(surface.x), device=device), torch.eye(len(surface.x))
    shifted = Loop(surface).shifted(everything, surface.x + 2)
    assert torch.equal((shifted - surface.x).cpu(), 2 * identity.double())
    assert torch.equal(Loop(surface).rows(everything).float().cpu(), identity)
    assert torch.equal(surface.values(surface.x + 2), surface.x + 2)
    assert [(t.stride(), t.storage_offset(), t.is_leaf) for t in surface.tensors_at(surface.x)] == [
        (t.stride(), t.storage_offset(), True) for t in tensors
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [40, 700, 2100])
def test_a_replay_of_any_batch_size_equals_plain_calls(size):
    x = torch.linspace(-1, 1, size, device="cuda", requires_grad=True)
    surface = Surface(Subject(Case(lambda x: (SlightlyOff.apply(x),), (x,), (Slot("x", 0),)), Pulse()))
    replayed, some = Replayed(Graphs(surface), surface), torch.arange(size - 1, 0, -7, device="cuda")
    values = surface.x[some] / 3
    assert torch.equal(replayed.shifted(some, values), Loop(surface).shifted(some, values))
    assert torch.equal(replayed.rows(some), Loop(surface).rows(some))
