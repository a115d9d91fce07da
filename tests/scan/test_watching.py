"""What is counted, recorded and chosen for the checks, and what the script must not notice."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from gradcheck_cli.scan.live.choosing import MOST_NUMBERS


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class SquareWrongAboveTen(Square):
    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].clamp(max=10)


class SumOfSquares(Square):
    """The last rows' gradient is `late` times what it should be."""

    late = 1.0

    @staticmethod
    def forward(ctx, x):
        return Square.forward(ctx, x).mean() + 7

    @staticmethod
    def backward(ctx, g):
        gradient = Square.backward(ctx, g) / ctx.saved_tensors[0].numel()
        gradient[2**13 + 1 :] *= SumOfSquares.late
        return gradient


class Centre(Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, g):
        return g - g.mean(0)


class Squaring(nn.Module):
    def forward(self, x):
        return Square.apply(x)


def test_the_scripts_numbers_are_unchanged(watch):
    results = []

    def training():
        model = nn.Sequential(
            nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), Squaring(), nn.Dropout()
        )
        rnn = nn.LSTM(8, 8)
        parameters = [*model.parameters(), *rnn.parameters()]
        optimizer = torch.optim.AdamW(parameters)
        for _ in range(4):
            rnn(model(torch.randint(9, (16,))))[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(
            [*parameters, *model.buffers(), torch.rand(1), torch.tensor(torch.is_anomaly_enabled())]
        )

    watched = watch(training)
    torch.manual_seed(0)
    training()
    assert all(map(torch.equal, *results))
    assert not watched.findings and watched.ops["Square"].site.module == "3"


def test_torchs_own_complaint_about_work_in_place_stays(train):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(lambda h: h.exp().add_(1).sum())


def test_transforms_and_torchscript_still_work(train):
    def tested(x):
        return torch.where(torch.isnan(x), 0.0, x)

    def loss_of(h):
        return (
            torch.func.vmap(torch.func.grad(torch.sin))(h.flatten()).sum() + torch.jit.script(tested)(h).sum()
        )

    watched = train(loss_of)
    assert watched.steps == 2 and not watched.findings


@pytest.mark.parametrize(("optimizers", "steps"), [(0, 6), (1, 2), (2, 2)])
def test_a_step_is_an_update_or_else_a_backward(watch, optimizers, steps):
    def training():
        weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
        updates = [torch.optim.SGD([weight], lr=0.1) for weight in weights[:optimizers]]
        for batch in range(1, 7):
            (weights[0] @ weights[1]).backward()
            for optimizer in updates if batch % 3 == 0 else ():
                optimizer.step()

    assert watch(training).steps == steps


def test_a_gradient_penalty_asks_for_the_second_order(train):
    def penalty(h):
        return torch.autograd.grad(Square.apply(h).sum(), h, create_graph=True)[0].square().sum()

    assert [case.second_order for case in train(penalty).ops["Square"].cases] == [True]
    assert [case.second_order for case in train(lambda h: Square.apply(h).sum()).ops["Square"].cases] == [
        False
    ]


def test_each_layout_gets_a_case(train):
    watched = train(lambda h: Square.apply(h).sum() + Square.apply(h.T).sum() + Square.apply(h + 1).sum())
    assert sorted(case.call for case in watched.ops["Square"].cases) == [
        "x: float32[4, 6]",
        "x: float32[6, 4]",
    ]


def test_the_one_call_that_reaches_a_faulty_branch_is_found(train):
    def layers(h):
        right = [SquareWrongAboveTen.apply(h.sin() + shift).mean() for shift in range(8)]
        return sum(right) + SquareWrongAboveTen.apply(h.sin() + 20).mean()  # here

    train(layers).only("wrong-gradient/value", layers)


@pytest.mark.parametrize(("late", "is_wrong"), [(1.0, False), (1.03, True)])
def test_the_rows_that_the_checks_never_get_are_judged_in_the_step(train, monkeypatch, late, is_wrong):
    monkeypatch.setattr(SumOfSquares, "late", late)
    op = train(lambda h: SumOfSquares.apply(h), 1, (2**14, 16)).ops["SumOfSquares"]
    assert [case.size <= MOST_NUMBERS + 1 for case in op.cases] == [True]
    assert (bool(op.findings), op.is_confirmed) == (is_wrong, not is_wrong)


def test_a_narrow_call_is_checked_in_float32(train):
    (case,) = train(lambda h: Square.apply(h.bfloat16()).sum()).ops["Square"].cases
    assert case.dtype == "float32"


def test_a_large_call_is_cut_only_if_its_rows_are_independent(train):
    ops = train(lambda h: F.softplus(Centre.apply(Square.apply(h))).mean(), 1, (2**14, 16)).ops
    assert ops["Square"].cases[0].size <= MOST_NUMBERS < ops["Centre"].cases[0].size


def test_a_registered_operator_gets_a_case_and_one_that_autograd_derives_does_not(train):
    @torch.library.custom_op("watching::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_autograd(
        lambda ctx, g: g * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    torch.library.define("watching::twice", "(Tensor x) -> Tensor")
    torch.library.impl("watching::twice", "CompositeImplicitAutograd", lambda x: 2 * x)
    ops = train(lambda h: sine(torch.ops.watching.twice(h)).sum()).ops
    assert list(ops) == ["watching::sine"] and ops["watching::sine"].replayed == 2
    assert [case.call for case in ops["watching::sine"].cases] == ["x: float32[6, 4]"]
