"""A backward that is made for its input's gradient is wiped on purpose. That excuses no other."""

import pytest
import torch
from torch import nn


def fresh():
    return torch.randn(6, 4, requires_grad=True)


def attack_then_train(backward):
    backward(x := fresh())
    backward(x.detach() + 0.1 * x.grad.sign())


def attack_in_place(backward):
    x, delta = torch.randn(6, 4), torch.zeros(6, 4, requires_grad=True)
    for _ in range(3):
        backward(x + delta)
        delta.data.add_(0.1 * delta.grad.sign())
        delta.grad.zero_()


def attack_through_numpy(backward):
    backward(x := fresh())
    backward(torch.from_numpy(x.detach().numpy() + x.grad.numpy()))


def saliency(backward):
    backward(x := fresh())
    assert x.grad.shape == x.shape
    backward(fresh())


def penalty(backward):
    backward(x := fresh(), create_graph=True)
    backward(fresh(), x.grad.square().sum())


def logged(backward):
    for _ in range(2):
        backward(x := fresh())
        assert x.grad.norm().item()


def logged_once(backward):
    for micro_batch in range(2):
        backward(x := fresh())
        assert micro_batch or x.grad.norm().item()


def logged_without_a_loop(backward):
    backward(first := fresh())
    backward(second := fresh())
    assert first.grad.norm() + second.grad.norm()


def attack_in_each_micro_batch(backward):
    for _ in range(2):
        attack_then_train(backward)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("step", "is_faulty"),
    [
        *(
            (step, False)
            for step in (attack_then_train, attack_in_place, attack_through_numpy, saliency, penalty)
        ),
        *((step, True) for step in (logged, logged_once, logged_without_a_loop, attack_in_each_micro_batch)),
    ],
)
def test_only_the_backward_whose_input_gradient_is_used_is_excused(watch, step, is_faulty):
    def training():
        layer = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

        def backward(x, extra=0, create_graph=False):
            optimizer.zero_grad()
            (layer(x).square().mean() + extra).backward(create_graph=create_graph)  # here

        for _ in range(7):  # most of which are not recorded
            step(backward)
            optimizer.step()

    watched = watch(training)
    if is_faulty:
        assert "gets 1 of this step's 2 backward" in watched.only("wrong-gradient/value", training).summary
    else:
        assert not watched.findings


def test_a_gan_whose_two_losses_share_one_line(watch):
    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def training():
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        for_maker, for_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (maker, critic))
        for _ in range(3):
            fake = maker(noise := fresh())
            update(for_critic, critic(fake.detach()).sigmoid().mean())
            update(for_maker, critic(fake).tanh().mean())
            assert noise.grad.any()

    assert not watch(training).findings
