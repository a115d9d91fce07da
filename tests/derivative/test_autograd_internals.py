import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.torch_internals import autograd


def test_a_functions_forward_is_told_from_no_grad_and_inference():
    seen = []

    class Looks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(autograd.is_inside_function())
            with autograd.as_outside_functions():
                seen.append(autograd.is_inside_function())
            return x.clone()

    Looks.apply(torch.ones(1))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            seen.append(autograd.is_inside_function())
    assert seen == [True, False, False, False]


def test_a_callback_runs_after_the_last_node():
    x, order = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: order.append("leaf"))
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: autograd.after_this_backward(lambda: order.append("end")))
    y.backward()
    assert order == ["leaf", "end"]


def test_a_reentrant_checkpoint_can_be_let_through():
    def gradient():
        x = torch.ones(1, requires_grad=True)
        return torch.autograd.grad(checkpoint(torch.exp, x, use_reentrant=True), x)[0]

    with pytest.raises(RuntimeError, match=r"[Cc]heckpoint"):
        gradient()
    with autograd.allowing_reentrant_checkpoints():
        assert gradient() == torch.ones(1).exp()
