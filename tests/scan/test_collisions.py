"""Writes at duplicate indices. However few collide, and whichever thread wins, the verdict is the same."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.scan.live import repeats
from gradcheck_cli.torch_internals.saved_tensors import can_see_saved_hooks

ROWS = 512
DISTINCT = torch.arange(ROWS)
ONE_TWICE = torch.cat([DISTINCT[:-1], DISTINCT[:1]])


def assigned(index, h):
    out = torch.zeros_like(h)
    out[index] = h
    return out


def assigned_in_a_view(index, h):
    out = torch.zeros(4, 2, ROWS)
    out[:, 1].T[index] = h
    return out[:, 1]


WRITES = [
    assigned,
    assigned_in_a_view,
    lambda index, h: torch.zeros_like(h).index_put_((index,), h),
    lambda index, h: torch.index_copy(torch.zeros_like(h), 0, index, source=h),
    lambda index, h: torch.zeros_like(h).scatter(0, index[:, None].expand_as(h), h),
    lambda index, h: torch.zeros(ROWS).put(index, h[:, :1]),
    lambda index, h: checkpoint(assigned, index, h, use_reentrant=True),
]


@pytest.mark.parametrize("write", WRITES)
def test_one_collision_is_found(train, write):
    (found,) = train(lambda h: write(ONE_TWICE, h).exp().sum(), 1, (ROWS, 4)).findings
    assert (found.verdict, found.cause) == ("wrong-gradient", "value") and "one element" in found.summary


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda h: sum(write(DISTINCT, h).exp().sum() for write in WRITES),
        lambda h: torch.zeros_like(h).index_put((ONE_TWICE,), h, accumulate=True).exp().sum(),
        lambda h: assigned(ONE_TWICE, h)[1:].exp().sum(),  # they meet in a row that is dropped
        lambda h: assigned_in_a_view(ONE_TWICE, h)[:, 1:].exp().sum(),
        lambda h: assigned(ONE_TWICE, h * (ONE_TWICE > 0)[:, None]).exp().sum(),  # both write zeros
        lambda h: h.index_put((ONE_TWICE,), torch.randn(ROWS, 4)).exp().sum(),  # neither needs a gradient
    ],
)
def test_harmless_writes(train, loss_of):
    watched = train(loss_of, 1, (ROWS, 4))
    assert not watched.findings and watched.journal.proven_steps == {1}


def test_a_collision_that_threads_may_decide_is_a_race(train, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def loss_of(h):
        return torch.zeros_like(h).index_put((ONE_TWICE,), h).exp().sum()  # here

    found = train(loss_of, 1, (ROWS, 16)).only("nondeterminism/race", loss_of)
    assert "16 are overwritten" in found.evidence[0]


@pytest.mark.skipif(not can_see_saved_hooks(), reason="needs torch 2.8")
def test_a_sum_in_another_order_is_harmless(train, monkeypatch):
    rounding, forward = itertools.count(), repeats.forward_again
    monkeypatch.setattr(repeats, "forward_again", lambda *given: forward(*given) + 1e-6 * next(rounding))

    def loss_of(h):
        return torch.zeros_like(h).index_add(0, ONE_TWICE, h).exp().sum()  # here

    assert train(loss_of, 1, (ROWS, 4)).only("nondeterminism/reordering", loss_of).defect is False
