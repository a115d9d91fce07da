"""Where NaN or infinity begins, and the infinities that are normal."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

CAUSAL = torch.ones(6, 6).triu(1).bool()


def branch_not_taken(h):
    safe = torch.where(h > 0, h.sqrt(), h)  # here
    return safe.tanh().sum()


def log_of_negative(h):
    logs = h.log()  # here
    return (logs.tanh() + 1).square().mean()


def exp_overflows(h):
    weights = (500 * h).exp()  # here
    return (weights / weights.sum()).sum()


def row_all_masked(h):
    scores = (h @ h.T).masked_fill(CAUSAL.T | torch.eye(6, dtype=torch.bool), -math.inf)
    weights = scores.softmax(-1)  # here
    return (weights @ h).sum()


def count_of_zero(h):
    mask = torch.zeros(6, 4)
    mean = (h * mask).sum() / mask.sum()  # here
    return mean + h.square().mean()


def nan_in_data(h):
    target = torch.full_like(h, math.nan)
    loss = F.mse_loss(h, target)  # here
    return 2 * loss


def inside_a_checkpoint(h):
    def block(x):
        return x.log()  # here

    return checkpoint(block, h, use_reentrant=True).sum()


def norm_of_zero(h):
    distances = (h[:, None] - h).square().sum(-1).sqrt()  # here
    return distances.mean()


@pytest.mark.parametrize(
    ("loss_of", "verdict"),
    [
        (norm_of_zero, "wrong-gradient"),
        (branch_not_taken, "wrong-gradient"),
        (log_of_negative, "wrong-output"),
        (exp_overflows, "wrong-output"),
        (row_all_masked, "wrong-output"),
        (count_of_zero, "wrong-output"),
        (nan_in_data, "wrong-output"),
        (inside_a_checkpoint, "wrong-output"),
    ],
)
def test_the_line_where_it_begins(train, loss_of, verdict):
    assert train(loss_of).only(f"{verdict}/non-finite", loss_of).step == 1


def test_the_value_that_did_it(train):
    assert "the input = -" in " ".join(train(log_of_negative).findings[0].evidence)


def test_a_late_step_has_its_number(train):
    offsets = iter([1.0] * 4 + [0.0] * 2)

    def late(h):
        return (0 * h + next(offsets)).sqrt().sum()  # here

    assert train(late, steps=6).only("wrong-gradient/non-finite", late).step == 5


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda h: ((h @ h.T).masked_fill(CAUSAL, -math.inf).softmax(-1) @ h).sum(),
        lambda h: (h @ h.T + CAUSAL.float().neg().add(1).log()).logsumexp(-1).sum(),
        lambda h: h.relu().sqrt().sum(),  # relu's backward drops the infinite slope
    ],
)
def test_an_infinity_that_reaches_nothing_is_normal(train, loss_of):
    assert not train(loss_of).findings


@pytest.mark.parametrize(
    "is_bad", [lambda loss: torch.isnan(loss), math.isnan, lambda loss: not loss.isfinite()]
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_script_that_gives_up_before_the_backward(watch, is_bad):
    def training():
        weight = torch.ones(3, requires_grad=True)
        for shift in (1, -2):
            loss = (weight + shift).log().sum()  # here
            if is_bad(loss):
                break
            loss.backward()

    assert watch(training).only("wrong-output/non-finite", training).step == 2


@pytest.mark.parametrize("has_scaler", [True, False])
def test_an_overflow_is_normal_only_if_a_scaler_skips_it(watch, has_scaler):
    def training():
        layer, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**20, enabled=has_scaler)
        optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
        for _ in range(8):
            y = layer(torch.randn(6, 4)).half().float()  # here
            loss = y.square().mean() * (1 if has_scaler else 2**20)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    watched = watch(training)
    assert watched.steps == 8
    if has_scaler:
        assert not watched.findings and "skipped" in watched.journal.notes[-1]
    else:
        assert "overflows" in watched.only("wrong-gradient/non-finite", training).summary


def test_an_update_that_makes_a_parameter_nan(watch):
    def training():
        layer = torch.nn.Embedding(4, 4).half()
        optimizer = torch.optim.Adam(layer.parameters())
        for _ in range(2):
            layer(torch.arange(3)).float().sum().backward()
            optimizer.step()  # here

    assert (
        "weight is not finite after an update"
        in watch(training).only("wrong-output/non-finite", training).summary
    )


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("has_scaler", [True, False])
def test_anomaly_mode_that_stops_at_a_scalers_overflow_is_explained(watch, has_scaler):
    def training():
        layer, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu", 2.0**30, enabled=has_scaler)
        torch.optim.SGD(layer.parameters(), lr=1e-3)
        with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
            loss = layer(torch.randn(6, 4)).half().float().square().mean()
            scaler.scale(loss * (1 if has_scaler else 2**30)).backward()

    gc.collect()  # the scalers of other tests
    assert bool(watch(training).journal.died_of) == has_scaler
