"""RMS, group, QK and L2 norms."""

import torch
import torch.nn.functional as F
from fusion import accumulated, backward_of, dot, draw, fused, leaves, mixed_rows

EPS = 1e-6


def rows_and_weight(dtype, device):
    return leaves(dtype, device, mixed_rows(16), 1 + 0.2 * draw(16))


def rows_and_offset(dtype, device):
    return leaves(dtype, device, mixed_rows(16), 0.08 * draw(16))


def rows(dtype, device):
    return leaves(dtype, device, mixed_rows(12))


def queries_and_keys(dtype, device):
    q, k = draw(4, 8), draw(5, 8)
    q[0] *= 30
    k[1] *= 0.05
    return leaves(dtype, device, q, k)


def feature_maps(dtype, device):
    x = draw(3, 4, 9)
    x[1] *= 100
    x[2] = 0
    return leaves(dtype, device, x)


def _rstd(x):
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _through_rms(g, x, rstd):
    unit = x * rstd
    return rstd * (g - unit * dot(g, unit) / x.shape[-1])


@accumulated
def rms_norm_plain(x, weight):
    return x * _rstd(x) * weight


def _rms_backward(g, x, weight):
    return _through_rms(g * weight, x, _rstd(x)), (g * x * _rstd(x)).sum(0)


rms_norm = fused(rms_norm_plain, _rms_backward)
rms_norm_bfloat16 = fused(rms_norm_plain, _rms_backward, only=torch.bfloat16)


@backward_of(rms_norm_plain)
def rms_norm_eps_outside(g, x, weight):
    """The gradient for x adds epsilon after the root, which matters only in the small rows."""
    rstd = 1 / (x.square().mean(-1, keepdim=True).sqrt() + EPS)
    return _through_rms(g * weight, x, rstd), (g * x * _rstd(x)).sum(0)


@accumulated
def offset_rms_norm_plain(x, offset):
    return x * _rstd(x) * (1 + offset)


@backward_of(offset_rms_norm_plain, only=torch.bfloat16)
def offset_rms_norm_unit_gain(g, x, offset):
    """The gradient for x takes the gain, 1 + offset, to be 1."""
    return _through_rms(g, x, _rstd(x)), (g * x * _rstd(x)).sum(0)


def l2_normalize_plain(x):
    return F.normalize(x, dim=-1, eps=1e-8)


@backward_of(l2_normalize_plain)
def l2_normalize(g, x):
    """Right: below the floor, the op is linear."""
    norm = x.norm(dim=-1, keepdim=True)
    floored = norm.clamp_min(1e-8)
    unit = x / floored
    return (g - (norm > 1e-8) * unit * dot(g, unit)) / floored


@backward_of(l2_normalize_plain)
def l2_normalize_no_floor(g, x):
    """The backward divides by the norm without its floor, so padding gets NaN."""
    norm = x.norm(dim=-1, keepdim=True)
    return (g - x / norm * dot(g, x / norm)) / norm


def qk_norm_plain(q, k):
    return (q * _rstd(q)) @ (k * _rstd(k)).T


class QKNorm(torch.autograd.Function):
    """Right: the scores of RMS-normalised queries and keys."""

    @staticmethod
    def forward(ctx, q, k):
        ctx.save_for_backward(q, k)
        return qk_norm_plain(q, k)

    @staticmethod
    def backward(ctx, g):
        q, k = ctx.saved_tensors
        rq, rk = _rstd(q), _rstd(k)
        return _through_rms(g @ (k * rk), q, rq), _through_rms(g.T @ (q * rq), k, rk)


@torch.compile(backend="aot_eager")
def qk_norm_compiled(q, k):
    return QKNorm.apply(q, k)


@backward_of(qk_norm_plain)
def qk_norm_constant_key_scale(g, q, k):
    """The keys' gradient treats their scale as a constant, and so lacks the projection."""
    return _through_rms(g @ (k * _rstd(k)), q, _rstd(q)), g.T @ (q * _rstd(q)) * _rstd(k)


def group_norm_plain(x, weight, bias):
    return F.group_norm(x, 2, weight, bias, eps=1e-5)


def _group_norm_backward(g, x, weight, bias):
    groups = x.reshape(len(x), 2, -1)
    rstd = (groups.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    unit = (groups - groups.mean(-1, keepdim=True)) * rstd
    h = (g * weight[:, None]).reshape(groups.shape)
    to_x = rstd * (h - h.mean(-1, keepdim=True) - unit * (h * unit).mean(-1, keepdim=True))
    return to_x.reshape(x.shape), (g * unit.reshape(x.shape)).sum((0, 2)), g.sum((0, 2))


_group_norm = fused(group_norm_plain, _group_norm_backward)


@backward_of(group_norm_plain, only=torch.float32)
def _group_norm_sample_variance(g, x, weight, bias):
    to_x, _, to_bias = _group_norm_backward(g, x, weight, bias)
    groups = x.reshape(len(x), 2, -1)
    unit = (groups - groups.mean(-1, keepdim=True)) * (groups.var(-1, keepdim=True) + 1e-5).rsqrt()
    return to_x, (g * unit.reshape(x.shape)).sum((0, 2)), to_bias


class GroupNorm(torch.nn.Module):
    """Right: four channels in two groups."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.25, 0.75, 1.0, 0.875]))
        self.bias = torch.nn.Parameter(torch.tensor([0.125, -0.25, 0.0, 0.5]))

    def forward(self, x):
        return _group_norm(x, self.weight, self.bias)


class GroupNormSampleVariance(GroupNorm):
    """The weight's gradient alone uses the sample variance, and is 2.8% too small."""

    def forward(self, x):
        return _group_norm_sample_variance(x, self.weight, self.bias)
