"""Flash-style, grouped, soft-capped and masked attention, and rotary embeddings."""

import math

import torch
from fusion import accumulated, backward_of, dot, draw, leaves, mixed_rows

CAP = 5.0
WINDOW = 3
YARN = 1 + 0.1 * math.log(1.5)


def padded_sequence(dtype, device):
    """Six positions; one query is sharp and the last position is padding."""
    q, k, v = draw(3, 6, 4)
    q[2] *= 12
    q[5] = k[5] = v[5] = 0
    return *leaves(dtype, device, q.clone(), k.clone(), v.clone()), torch.arange(6, device=device) < 5


def grouped_heads(dtype, device, sharpness):
    """Two query heads share each of two key heads."""
    q = draw(2, 2, 5, 4)
    q[:, 1] *= sharpness
    return leaves(dtype, device, q, draw(2, 1, 5, 4), draw(2, 1, 5, 4))


def masked_scores(dtype, device):
    """One row is sharp, and one is masked whole."""
    scores, mask = draw(5, 12), torch.rand(5, 12) < 0.7
    scores[1] *= 4
    mask[4] = False
    return *leaves(dtype, device, scores), mask.to(device)


def rotary_rows(dtype, device):
    return leaves(dtype, device, mixed_rows(12))


def rotary_pair(dtype, device):
    return leaves(dtype, device, mixed_rows(8), mixed_rows(8))


def _band(q, width):
    position = torch.arange(q.shape[-2], device=q.device)
    lag = position[:, None] - position
    return (lag >= 0) & (lag < width)


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def _through_scores(to_scores, q, k):
    to_scores = to_scores / math.sqrt(q.shape[-1])
    return to_scores @ k, (to_scores.mT @ q).sum_to_size(k.shape)


def _flash_forward(ctx, q, k, v, real, width):
    scores = _scores(q, k).masked_fill(~(_band(q, width) & real), -math.inf)
    lse = scores.logsumexp(-1, True)
    out = (scores - lse).exp() @ v
    ctx.save_for_backward(q, k, v, real, out, lse)
    return out


def _flash_backward(ctx, g, width):
    q, k, v, real, out, lse = ctx.saved_tensors
    p = (_scores(q, k) - lse).masked_fill(~(_band(q, width) & real), -math.inf).exp()
    return *_through_scores(p * (g @ v.mT - dot(g, out)), q, k), p.mT @ g, None


class FlashCausal(torch.autograd.Function):
    """Right: the backward rebuilds the probabilities from the saved logsumexp."""

    @staticmethod
    def forward(ctx, q, k, v, real):
        return _flash_forward(ctx, q, k, v, real, len(q))

    @staticmethod
    def backward(ctx, g):
        return _flash_backward(ctx, g, len(g))


class FlashWindowOffByOne(torch.autograd.Function):
    """The backward's window is one key wider than the forward's."""

    @staticmethod
    def forward(ctx, q, k, v, real):
        return _flash_forward(ctx, q, k, v, real, WINDOW)

    @staticmethod
    def backward(ctx, g):
        return _flash_backward(ctx, g, WINDOW + 1)


def _capped_probabilities(q, k):
    return (CAP * (_scores(q, k) / CAP).tanh()).masked_fill(~_band(q, WINDOW), -math.inf).softmax(-1)


def capped_window_gqa_plain(q, k, v):
    return _capped_probabilities(q, k) @ v


@backward_of(capped_window_gqa_plain)
def capped_window_gqa(g, q, k, v):
    """Right, also where the cap saturates."""
    p, to_p = _capped_probabilities(q, k), g @ v.mT
    to_scores = p * (to_p - dot(p, to_p)) / (_scores(q, k) / CAP).cosh().square()
    return *_through_scores(to_scores, q, k), (p.mT @ g).sum(1, keepdim=True)


def _causal_probabilities(q, k):
    return _scores(q, k).masked_fill(~_band(q, q.shape[-2]), -math.inf).softmax(-1)


@accumulated
def gqa_plain(q, k, v):
    return _causal_probabilities(q, k) @ v


@backward_of(gqa_plain, only=torch.float16)
def gqa_key_scale(g, q, k, v):
    """The keys' gradient leaves base 2 with 0.6631 for ln 2 = 0.6931, and is 4.3% too small."""
    p, to_p = _causal_probabilities(q, k), g @ v.mT
    to_q, to_k = _through_scores(p * (to_p - dot(p, to_p)), q, k)
    return to_q, to_k * math.log2(math.e) * 0.6631, (p.mT @ g).sum(1, keepdim=True)


@accumulated
def masked_softmax_plain(scores, mask):
    return scores.masked_fill(~mask, -1e9).softmax(-1) * mask


@backward_of(masked_softmax_plain, only=torch.bfloat16)
def masked_softmax(g, scores, mask):
    """Right: a row that is masked whole gives zeros and gets zeros."""
    p = masked_softmax_plain(scores, mask)
    return p * (g - dot(p, g))


def _rotate(x, sign):
    """Turns the first eight features in interleaved pairs, and passes the rest through."""
    like = {"dtype": x.dtype, "device": x.device}
    angle = sign * torch.arange(len(x), **like)[:, None] * 1e4 ** (-torch.arange(4, **like) / 4)
    even, odd, cos, sin = x[:, 0:8:2], x[:, 1:8:2], angle.cos(), angle.sin()
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return torch.cat([turned.flatten(1), x[:, 8:]], -1)


def partial_rope_plain(x):
    return _rotate(x, 1)


@backward_of(partial_rope_plain, only=torch.float32)
def partial_rope(g, x):
    """Right."""
    return _rotate(g, -1)


def yarn_rope_plain(q, k):
    return YARN * torch.stack([_rotate(q, 1), _rotate(k, 1)])


@backward_of(yarn_rope_plain)
def yarn_rope_unscaled_keys(g, q, k):
    """The keys' gradient lacks YaRN's magnitude correction of 4%."""
    return YARN * _rotate(g[0], -1), _rotate(g[1], -1)
