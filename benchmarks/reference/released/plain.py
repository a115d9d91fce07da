"""What each kernel should compute, in plain torch. Each result has the dtype that the kernel gives it."""

import torch
from torch.nn import functional

EPSILON = 1e-6
IGNORED = -100


def _at_least_float32(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit_rms(x):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()


def rms_norm(x, weight):
    return _unit_rms(x) * weight


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def gated_rms_norm(x, gate, weight):
    return rms_norm(x, weight) * functional.silu(gate)


def layer_norm(x, weight, bias):
    return rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def group_norm(x, weight, bias, groups):
    """x is (batch, channels, length)."""
    grouped = x.reshape(len(x), groups, -1)
    normal = _unit_rms(grouped - grouped.mean(-1, keepdim=True)).reshape(x.shape)
    return normal * weight[:, None] + bias[:, None]


def poly_norm(x, weights, bias):
    return sum(weight * _unit_rms(x**power) for weight, power in zip(weights, (3, 2, 1), strict=True)) + bias


def dyt(x, alpha, weight, bias):
    return torch.tanh(alpha * x) * weight + bias


def l2_norm(x):
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def swiglu(gate, x):
    return functional.silu(gate) * x


def swiglu_of_halves(both):
    return swiglu(*both.chunk(2, -1))


def geglu(gate, x):
    return functional.gelu(gate, approximate="tanh") * x


def relu_squared(x):
    return x.relu().square()


def softmax(x):
    return x.softmax(-1)


def rope(q, k, cos, sin):
    """q and k are (batch, heads, time, width); cos and sin are (batch, time, width)."""

    def turned(x):
        real, imaginary = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-imaginary, real], -1) * sin[:, None]

    return turned(q), turned(k)


def cross_entropy(logits, labels, reduction):
    return functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction=reduction)


def token_losses(logits, labels):
    return cross_entropy(_at_least_float32(logits), labels, "none")


def linear_cross_entropy(x, weight, labels):
    return cross_entropy(_at_least_float32(x @ weight.T), labels, "mean")


def kl_divergence(log_q, p):
    log_q, p = _at_least_float32(log_q), _at_least_float32(p)
    return (torch.xlogy(p, p) - p * log_q).sum() / len(p)


def short_convolution(x, weight, bias):
    """x is (batch, time, channels), and each channel has a causal filter of its own."""
    length, taps = x.shape[1], weight.shape[1]
    padded = functional.pad(x, (0, 0, taps - 1, 0))
    return functional.silu(sum(padded[:, tap : tap + length] * weight[:, tap] for tap in range(taps)) + bias)


def token_shift(x):
    return functional.pad(x, (0, 0, 1, -1)) - x


def embedding(table, index):
    return functional.embedding(index, table)


def hgrn(x, log_decay):
    """The running sum along axis 1, which decays before each term is added."""
    terms, decays = x.unbind(1), log_decay.exp().unbind(1)
    states = [terms[0]]
    for term, decay in zip(terms[1:], decays[1:], strict=True):
        states.append(torch.addcmul(term, decay, states[-1]))
    return torch.stack(states, 1)


def gated_linear_attention(q, k, v, log_decay):
    """Each is (batch, time, heads, width)."""
    memories = hgrn(k[..., None] * v[..., None, :], log_decay[..., None])
    return (q[..., None] * memories).sum(-2) * q.shape[-1] ** -0.5


def causal_attention(q, k, v):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v
