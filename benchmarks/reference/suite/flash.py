"""Tiled attention with an online softmax. As on tensor cores, every factor of a product has 16 bits."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from emulation import blocks, load, rounded, store

TILE = 64
DTYPES = (torch.float16, torch.bfloat16)


def _lag(q):
    position = torch.arange(q.shape[-2], device=q.device)
    return position[:, None] - position


def _alibi_slopes(q):
    heads = q.shape[1]
    return 2 ** (-8 * torch.arange(1, heads + 1, device=q.device) / heads)


def causal_plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def eager_plain(q, k, v, window=None, cap=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if cap:
        scores = cap * torch.tanh(scores / cap)
    hidden = (_lag(q) < 0) | (_lag(q) >= (window or q.shape[-2]))
    return scores.masked_fill(hidden, -math.inf).float().softmax(-1).to(q.dtype) @ v


def alibi_plain(q, k, v):
    bias = (-_alibi_slopes(q)[:, None, None] * _lag(q)).masked_fill(_lag(q) < 0, -math.inf)
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias.float()).to(q.dtype)


@dataclass(frozen=True)
class Scoring:
    """How products of queries and keys become causal scores."""

    window: int | None = None
    cap: float | None = None
    slopes: torch.Tensor | None = None

    def tile(self, q, k, keys):
        """Returns the scores against these keys, and the slope of the soft cap there."""
        scores, slope, lag = q @ k[..., keys, :].mT / math.sqrt(q.shape[-1]), 1, _lag(q)[:, keys]
        if self.cap:
            squashed = torch.tanh(scores / self.cap)
            scores, slope = self.cap * squashed, 1 - squashed.square()
        if self.slopes is not None:
            scores = scores - self.slopes[:, None, None] * lag
        return scores.masked_fill((lag < 0) | (lag >= (self.window or q.shape[-2])), -math.inf), slope


def _per_query_head(q, *shared):
    return [t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in shared]


def _forward(ctx, query, key, value, scoring, lse_dtype=None):
    if query.dtype not in DTYPES:
        raise RuntimeError("flash attention only supports float16 and bfloat16")
    q, k, v = load(query, *_per_query_head(query, key, value))
    peak, total, out = torch.full_like(q[..., :1], -1e30), 0, 0
    for keys in blocks(k.shape[-2], TILE):
        scores, _ = scoring.tile(q, k, keys)
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, fade = (scores - higher).exp(), (peak - higher).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        out = out * fade + rounded(weights, query) @ v[..., keys, :]
        peak = higher
    out, lse = (out / total).to(query.dtype), peak + total.log()
    ctx.save_for_backward(query, key, value, out, lse.to(lse_dtype or lse.dtype))
    ctx.scoring = scoring
    return out


def _backward(ctx, grad, scoring, query_scale=None, through_cap=True):
    g, q, key, value, out, lse = load(grad, *ctx.saved_tensors)
    k, v = _per_query_head(q, key, value)
    scale, delta = 1 / math.sqrt(q.shape[-1]), (g * out).sum(-1, keepdim=True)
    to_q, to_k, to_v = 0, [], []
    for keys in blocks(k.shape[-2], TILE):
        scores, slope = scoring.tile(q, k, keys)
        p = (scores - lse).exp()
        to_scores = rounded(p * (g @ v[..., keys, :].mT - delta) * (slope if through_cap else 1), grad)
        to_q = to_q + to_scores @ k[..., keys, :]
        to_k.append(to_scores.mT @ q * scale)
        to_v.append(rounded(p, grad).mT @ g)
    per_head = store(grad, torch.cat(to_k, -2), torch.cat(to_v, -2))
    to_key, to_value = (t.unflatten(1, (key.shape[1], -1)).sum(2) for t in per_head)
    return (to_q * (query_scale or scale)).to(grad.dtype), to_key, to_value, None, None


class Attention(torch.autograd.Function):
    """Query heads that share a key head each round their share of its gradient."""

    @staticmethod
    def forward(ctx, q, k, v, window=None, cap=None):
        return _forward(ctx, q, k, v, Scoring(window, cap))

    @staticmethod
    def backward(ctx, grad):
        return _backward(ctx, grad, ctx.scoring)


class AttentionNarrowLse(Attention):
    """Keeps each row's log-sum-exp in the op's dtype, which rounds it as the plain version does a score."""

    @staticmethod
    def forward(ctx, q, k, v):
        return _forward(ctx, q, k, v, Scoring(), lse_dtype=q.dtype)


class AttentionPaddedScale(Attention):
    """Wrong: the queries' gradient is scaled by the head size after padding to a multiple of 32."""

    @staticmethod
    def backward(ctx, grad):
        padded = math.ceil(grad.shape[-1] / 32) * 32
        return _backward(ctx, grad, ctx.scoring, query_scale=1 / math.sqrt(padded))


class AttentionShortWindow(Attention):
    """Wrong: backward's window is one key short."""

    @staticmethod
    def backward(ctx, grad):
        return _backward(ctx, grad, replace(ctx.scoring, window=ctx.scoring.window - 1))


class AttentionLinearCap(Attention):
    """Wrong: backward leaves out the slope of the soft cap."""

    @staticmethod
    def backward(ctx, grad):
        return _backward(ctx, grad, ctx.scoring, through_cap=False)


class AlibiClampedHead(torch.autograd.Function):
    """Wrong: backward clamps the head's index one too low, so the last head takes its neighbour's slope."""

    @staticmethod
    def forward(ctx, q, k, v):
        return _forward(ctx, q, k, v, Scoring(slopes=_alibi_slopes(q)))

    @staticmethod
    def backward(ctx, grad):
        heads = torch.arange(grad.shape[1], device=grad.device).clamp(max=grad.shape[1] - 2)
        return _backward(ctx, grad, Scoring(slopes=ctx.scoring.slopes[heads]))
