"""Right ops of the kinds that people write, for one_check.py."""

import torch
import torch.nn.functional as F


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, grad):
        logits, labels = ctx.saved_tensors
        return grad * (logits.softmax(1) - F.one_hot(labels, logits.shape[1])) / len(labels), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


def conv_and_batch_norm(x, weight, bias):
    return F.batch_norm(F.conv2d(x, weight, bias, padding=1), None, None, training=True)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def gated_scan(x, gate):
    state, states = torch.zeros_like(x[0]), []
    for value, kept in zip(x, gate.sigmoid(), strict=True):
        states.append(state := kept * state + (1 - kept) * value)
    return torch.stack(states)
