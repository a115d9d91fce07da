"""MoE routing, and maxima with ties."""

import torch
import torch.nn.functional as F
from fusion import backward_of, dot, draw, leaves


def router_logits(dtype, device):
    """Six tokens, from undecided to saturated; the last is masked padding."""
    logits = draw(6, 8) * torch.tensor([1e-2, 1, 1, 3, 15, 0])[:, None]
    return *leaves(dtype, device, logits), (torch.arange(6, device=device) < 5)[:, None]


def tied_signal(dtype, device):
    """Windows of four: one has two equal maxima, and the last row is padding."""
    x = draw(3, 12)
    x[0, 5] = x[0, 6] = 4
    x[2] = 0
    return leaves(dtype, device, x)


def tied_blocks(dtype, device):
    """Rows from 1e-3 to 1e3; in the third, two entries share the largest magnitude."""
    x = draw(5, 8)
    x[2, 1], x[2, 6] = 4, -4
    return leaves(dtype, device, x * torch.tensor([1e-3, 0.1, 1, 10, 1e3])[:, None])


def _chosen(logits):
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.topk(2).indices, True)


def top2_router_plain(logits, real):
    return logits.masked_fill(~_chosen(logits), -torch.inf).softmax(-1) * real


@backward_of(top2_router_plain)
def top2_router(g, logits, real):
    """Right: a softmax over the two chosen experts."""
    weights = top2_router_plain(logits, real)
    return weights * (g - dot(weights, g))


def sigmoid_router_plain(logits, real):
    affinity = logits.sigmoid() * _chosen(logits)
    return affinity / affinity.sum(-1, keepdim=True) * real


@backward_of(sigmoid_router_plain)
def sigmoid_router_constant_total(g, logits, real):
    """The backward treats the sum that renormalises the chosen experts as a constant."""
    return g * sigmoid_router_plain(logits, real) * (-logits).sigmoid()


def max_pool_plain(x):
    return F.max_pool1d(x, 4)


@backward_of(max_pool_plain)
def max_pool(g, x):
    """Right: the first of the tied maxima gets the gradient."""
    return (F.one_hot(x.unflatten(1, (-1, 4)).argmax(-1), 4) * g[..., None]).flatten(1)


@backward_of(max_pool_plain)
def max_pool_every_tie(g, x):
    """Each tied maximum gets the whole gradient."""
    windows = x.unflatten(1, (-1, 4))
    return ((windows == windows.amax(-1, True)) * g[..., None]).flatten(1)


def amax_scale_plain(x):
    return x / x.abs().amax(-1, True)


@backward_of(amax_scale_plain)
def amax_scale(g, x):
    """Right: tied entries share the gradient of the scale."""
    amax = x.abs().amax(-1, True)
    tied = x.abs() == amax
    return (g - x.sign() * tied / tied.sum(-1, keepdim=True) * dot(g, x / amax)) / amax


@backward_of(amax_scale_plain)
def amax_scale_every_tie(g, x):
    """Each tied entry gets the whole gradient of the scale."""
    amax = x.abs().amax(-1, True)
    return (g - x.sign() * (x.abs() == amax) * dot(g, x / amax)) / amax
