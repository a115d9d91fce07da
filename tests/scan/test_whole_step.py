"""Is the gradient that the optimizer gets the derivative of the step's losses? Each fault has its twin."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.results.model import Status
from gradcheck_cli.scan.journal import STEP_GRADIENT, allows
from gradcheck_cli.scan.live import ending
from gradcheck_cli.scan.step import preparing, proving, replaying
from gradcheck_cli.scan.step.records import UNRECORDED
from gradcheck_cli.scan.step.slopes import OFFSETS, Sum, slope_of


class Scaled(Function):
    """A sine whose gradient is `factor` times the right one."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return ctx.factor * g * ctx.saved_tensors[0].cos(), None


class Rectifier(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x > 0)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Recomputed(Function):
    """Fills its module's `.grad` from inside the backward."""

    @staticmethod
    def forward(ctx, x, module, factor):
        ctx.x, ctx.module, ctx.factor = x.detach(), module, factor
        return module(x)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            ctx.module(x := ctx.x.requires_grad_()).backward(g)
        ctx.module.bias.grad.mul_(ctx.factor)
        return x.grad, None, None


def is_proven(watched):
    owed = [each for each in watched.journal.obligations if each.status.forbids_pass]
    return not watched.findings and not owed and watched.journal.proven_steps == {1, 2}


def fit(model, loss_of, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(torch.randn(6, 4)).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("function", "slope"),
    [(torch.sin, 1.0), (torch.relu, 0.0), (torch.relu, 1.0), (torch.abs, 0.0), (lambda t: t.sign() + t, 1.0)],
)
def test_a_bar_holds_every_slope_that_autograd_may_choose(function, slope):
    one, step = torch.ones(1, dtype=torch.float64), 1e-4
    measured = slope_of([Sum.of(one, function(one * offset * step)) for offset in OFFSETS], step)
    assert abs(measured.value - slope) <= measured.bar
    assert (measured.bar < 1e-8) == (function is torch.sin)


def with_ties(h):
    return Rectifier.apply(h - h.detach()).sum() + (h - h.detach()).abs().sum() + h.relu().amax(1).sum()


def with_a_penalty(h):
    (slope,) = torch.autograd.grad(h.tanh().sum(), h, create_graph=True)
    return slope.square().sum()


def under_autocast(h):
    with torch.autocast("cpu"):
        return Scaled.apply(h @ h.T, 1.0).float().square().mean()


def filled_in_place(h):
    out = torch.zeros_like(h)
    for row in range(len(h)):
        out[row] = h[row] * h[row - 1].detach()
    return F.dropout(F.rrelu(out, training=True)).square().sum()


class InFloat32(Scaled):
    @staticmethod
    def forward(ctx, x, factor):
        assert x.dtype == torch.float32
        ctx.save_for_backward(x.clone())
        ctx.mark_dirty(x)
        ctx.factor = factor
        return x.sin_()


def selectively_checkpointed(h):
    if not (contexts := getattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts", None)):
        pytest.skip("needs torch 2.5")
    keep = functools.partial(contexts, [torch.ops.aten.mm.default])
    return checkpoint(lambda x: (x @ x.T).tanh(), h, use_reentrant=False, context_fn=keep).sum()


@pytest.mark.parametrize(
    "loss_of",
    [
        with_ties,
        with_a_penalty,
        under_autocast,
        filled_in_place,
        selectively_checkpointed,
        lambda h: InFloat32.apply(h, 1.0).square().sum() + h.sum(),
        lambda h: checkpoint(lambda x: x * x.detach(), h, use_reentrant=True).sum(),
        lambda h: F.gumbel_softmax(h, hard=True)[:, 0].sum() + h.sum(),
        lambda h: F.embedding(torch.arange(3), h, padding_idx=0).sin().sum() + h.sum(),
        lambda h: Scaled.apply(Scaled.apply(h, 2.0), 0.5).sum(),  # wrong alone, right together
    ],
)
def test_a_healthy_step_is_proven(train, loss_of):
    watched = train(loss_of)
    assert is_proven(watched), (watched.findings, watched.journal.obligations)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0005), (torch.bfloat16, 1.02)])
def test_a_planted_error_is_named(train, dtype, factor):
    def loss_of(h):
        return Scaled.apply(h.to(dtype), factor).float().square().sum()  # here

    found = train(loss_of).only("wrong-gradient/value", loss_of)
    assert found.size.error == pytest.approx(factor - 1, rel=0.2)


class Product(Function):
    """A matrix product whose weight's gradient is `factor` times the right one."""

    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return x @ weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return g @ weight.T, ctx.factor * x.T @ g, None


@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_a_huge_weights_gradient_is_not_hidden_by_the_inputs(watch, monkeypatch, factor):
    for module in (proving, ending):
        monkeypatch.setattr(module, "HUGE_WEIGHT", 8)
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 1024, bias=False), nn.Linear(4, 4, bias=False)])

    def loss_of(x):
        h = model[0](x).unflatten(1, (-1, 4)).sum(1).bfloat16()
        return Product.apply(h.float(), model[1].weight, factor).square().sum()

    op = watch(lambda: fit(model, loss_of)).ops["Product"]
    assert bool(op.findings) == (factor != 1) and (op.findings or max(op.confirmed.values()) < 0.02)
    assert not op.cases  # the step has settled it either way


class Rounded(Function):
    """To 8 bits of its largest entry, which leaves the forward a slope."""

    @staticmethod
    def forward(ctx, x):
        unit = x.abs().max() / 127
        return (x / unit).round() * unit

    backward = staticmethod(lambda ctx, g: g)


class Shifted(Function):
    """The identity while its shift is zero, and the shift's gradient is wrong."""

    forward = staticmethod(lambda ctx, x, shift: x + shift)
    backward = staticmethod(lambda ctx, g: (g, 2 * g))


class FirstRowSet(Function):
    """Wrong alone: the row that it overwrites still gets a gradient."""

    forward = staticmethod(lambda ctx, buffer, row: torch.cat([row[None], buffer[1:]]))
    backward = staticmethod(lambda ctx, g: (g, g[0]))


def test_garbage_that_is_overwritten_does_not_hide_a_calls_slope(train):
    def filled(h):
        return FirstRowSet.apply(torch.cat([torch.full((1, 4), 1e30), h[1:]]), h[0]).sin().sum()

    assert max(train(filled).ops["FirstRowSet"].confirmed.values()) < 0.01


def test_only_a_rounding_forward_counts_as_a_surrogate(train):
    ops = train(lambda h: Rounded.apply(h).exp().sum() + Shifted.apply(h, h - h.detach()).exp().sum()).ops
    assert ops["Rounded"].has_surrogate and not ops["Shifted"].has_surrogate and ops["Shifted"].findings


def test_a_hook_is_named_with_its_factor(train):
    def halved(h):
        h.register_hook(lambda g: g / 2)  # here
        return h.square().sum()

    found = train(halved).only("wrong-gradient/value", halved)
    assert "exactly 1/2 of" in found.summary and allows(["surrogate"], found)


def test_a_write_that_autograd_does_not_see(train):
    def doubled(h):
        h.data.mul_(2)  # here
        return h.square().sum()

    assert "exactly 1/2 of" in train(doubled).only("wrong-gradient/value", doubled).summary


def test_one_of_torchs_own_ops(train):
    def overwritten(h):
        return torch.zeros(2, 4).index_copy(0, torch.tensor([0, 1, 0, 1, 0, 1]), h).exp().sum()  # here

    assert "index_copy" in train(overwritten).only("wrong-gradient/value", overwritten).summary


@pytest.mark.parametrize("factor", [1, -1])
def test_a_function_that_fills_grad_itself(watch, factor):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    watched = watch(lambda: fit(model, lambda x: Recomputed.apply(model[0](x), model[1], factor).exp().sum()))
    if factor == 1:
        assert is_proven(watched) and not watched.ops["Recomputed"].cases
    else:
        assert "1.bias has the wrong sign" in " ".join(watched.findings[0].evidence)


def test_an_op_that_needs_its_step_is_not_judged_alone_when_the_step_fails(watch):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    watched = watch(lambda: fit(model, lambda x: Recomputed.apply(model[0](x), model[1], 1).log().sum()))
    assert watched.findings[0].cause == "non-finite" and not watched.ops["Recomputed"].cases


def test_an_implicit_gradient_is_the_slope_of_the_solution(train):
    def equilibrium(h):
        z = torch.zeros_like(h)
        with torch.no_grad():
            for _ in range(40):
                z = (z / 2 + h).tanh()
        z = (z / 2 + h).tanh()
        slope = (1 - z.detach() ** 2) / 2
        z.register_hook(lambda g: g / (1 - slope))
        return z.square().sum()

    assert is_proven(train(equilibrium))


@pytest.mark.parametrize(("empties_at", "subject"), [([0], None), ([0, 1], "lost"), ([], "carried")])
def test_accumulation(watch, empties_at, subject):
    def training():
        layer = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(3):
            for micro_batch in range(2):
                if micro_batch in empties_at:
                    optimizer.zero_grad(set_to_none=False)
                layer(torch.randn(6, 4)).square().mean().backward()  # here
            nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
            optimizer.step()

    watched = watch(training)
    if subject:
        assert watched.only("wrong-gradient/value", training).conditions["subject"] == subject
    else:
        assert is_proven(watched)


@pytest.mark.parametrize("attacks", [True, False])
def test_a_wipe_is_excused_only_if_the_script_uses_an_inputs_gradient(watch, attacks):
    def training():
        layer = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(3):
            x = torch.randn(6, 4)
            assert x.grad is None  # a constant's, as a library may keep a running mean in one
            for _ in range(2):
                optimizer.zero_grad()
                layer(x.requires_grad_()).square().mean().backward()  # here
                x = x.detach() + 0.1 * (x.grad.sign() if attacks else torch.randn(6, 4))
            optimizer.step()

    watched = watch(training)
    if attacks:
        assert is_proven(watched)
    else:
        assert watched.only("wrong-gradient/value", training).conditions["subject"] == "lost"


@pytest.mark.parametrize("empties_first", [True, False])
def test_two_optimizers_that_take_turns(watch, empties_first):
    def update(optimizer, loss):
        if empties_first:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def training():
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        for_maker, for_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (maker, critic))
        for turn in range(7):
            fake = maker(torch.randn(6, 4))
            update(for_critic, critic(fake.detach()).sigmoid().mean())
            if turn % 3 == 0:
                update(for_maker, critic(fake).tanh().mean())

    watched = watch(training)
    assert [found.conditions["subject"] for found in watched.findings] == (
        [] if empties_first else ["leaked"]
    )
    assert watched.journal.proven_steps >= ({1, 2} if empties_first else set())


def test_an_optimizer_may_collect_a_loss_over_the_steps_of_another(watch):
    def training():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        slow, fast = (torch.optim.SGD(each.parameters(), lr=0.01) for each in model)
        for batch in range(6):
            model(torch.randn(6, 4)).square().mean().backward()
            for optimizer in (slow, fast) if batch % 2 else (fast,):
                optimizer.step()
                optimizer.zero_grad()

    watched = watch(training)
    assert not watched.findings and not watched.journal.obligations


def test_parameters_that_are_cut_off(watch):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("encoder", "head", "spare", "frozen")})
    model.frozen.requires_grad_(False)

    def loss_of(x):
        codes = model.encoder(model.frozen(x)).detach()  # here
        return model.head(codes).square().sum()

    watched = watch(lambda: fit(model, loss_of))
    found = watched.only("wrong-gradient/value", loss_of)
    assert (found.rule, found.conditions["names"]) == ("no-gradient", ["encoder.weight", "encoder.bias"])
    assert allows(["no-gradient:encoder"], found) and not allows(["no-gradient:head"], found)
    assert any("spare.weight" in note for note in watched.journal.notes)


def test_a_teacher_under_no_grad_is_not_cut_off(watch):
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    assert is_proven(
        watch(lambda: fit(model, lambda x: F.mse_loss(model[0](x), torch.no_grad()(model[1])(x))))
    )


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_training_by_func_grad(watch, factor):
    class Sine(Scaled):
        forward = staticmethod(lambda x, factor: x.sin())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.factor = inputs[1]

    def training():
        weight = torch.randn(5)
        for _ in range(2):
            weight = weight - 0.1 * torch.func.grad(lambda w: Sine.apply(w, factor).sum())(weight)

    watched = watch(training)
    assert is_proven(watched) == (factor == 1) and bool(watched.ops["Sine"].findings) == (factor != 1)


def test_a_step_whose_replay_differs_is_owed(train):
    noise = iter(torch.arange(1.0, 100.0).tolist())

    class Drifting(Function):
        forward = staticmethod(lambda ctx, x: x + next(noise))
        backward = staticmethod(lambda ctx, g: g)

    watched = train(lambda h: Drifting.apply(h).square().sum())
    assert not watched.findings and [each.status for each in watched.journal.obligations] == [Status.FAILED]


def in_another_thread(h):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(lambda: h.sin()).result().sum()


def with_other_data(h):
    y = h.sin()
    y.data = y.data * 2
    return y.square().sum()


@pytest.mark.parametrize(
    "loss_of", [in_another_thread, with_other_data, lambda h: torch.func.jacrev(torch.sin)(h).sum()]
)
def test_a_step_that_cannot_be_recorded_says_why(train, loss_of):
    (owed,) = train(loss_of).journal.obligations
    assert (owed.what, owed.status, owed.why) == (STEP_GRADIENT, Status.FAILED, UNRECORDED)


def test_an_optimizer_with_copies_of_the_weights_proves_nothing(watch):
    def training():
        layer = nn.Linear(4, 4, bias=False)
        master = layer.weight.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD([master], lr=0.1)
        for _ in range(2):
            layer(torch.randn(6, 4)).sum().backward()
            master.grad, layer.weight.grad = layer.weight.grad, None
            optimizer.step()
            layer.weight.data.copy_(master)

    owed = watch(training).journal.obligations[-1]
    assert (owed.what, owed.status) == (STEP_GRADIENT, Status.FAILED) and "copies" in owed.why


def test_inference_keeps_its_fused_path(watch):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(3, 5, 8)
    results = []
    infer = torch.no_grad()(lambda: results.append(layer(x)))
    watch(infer)
    infer()
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("device", "attends"),
    [("cpu", False), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True))],
)
@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_a_call_behind_dropout_under_autocast(watch, monkeypatch, device, attends, factor):
    if device == "cpu":  # as if its random numbers depended on the dtype too
        for module in (preparing, replaying):
            monkeypatch.setattr(module, "draws_by_dtype", lambda call: bool(call.generators))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 32), nn.TransformerEncoderLayer(32, 2, 64) if attends else nn.Dropout(0.1)
    )
    model.to(device)

    def loss_of(x):
        with torch.autocast(device, torch.bfloat16):
            return Scaled.apply(model(x.to(device)[:, None]), factor).float().square().mean()  # here

    watched = watch(lambda: fit(model, loss_of))
    if factor == 1:
        assert is_proven(watched), (watched.findings, watched.journal.obligations)
    else:
        assert watched.only("wrong-gradient/value", loss_of).size.error == pytest.approx(0.02, rel=0.2)


@pytest.mark.gpu
def test_a_cuda_graph_can_be_captured(watch):
    def training():
        model, x = nn.Linear(4, 4).cuda(), torch.randn(6, 4, device="cuda")
        optimizer, captured = torch.optim.SGD(model.parameters(), lr=0.01), torch.cuda.CUDAGraph()

        def step():
            optimizer.zero_grad()
            Scaled.apply(model(x), 1.0).sum().backward()
            optimizer.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        with torch.cuda.graph(captured):
            step()
        before = model.weight.detach().clone()
        captured.replay()
        assert not torch.equal(before, model.weight)

    watched = watch(training)
    assert not watched.findings and watched.journal.proven_steps == {1}
