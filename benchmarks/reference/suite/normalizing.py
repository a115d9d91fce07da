"""RMS, layer and group norms."""

import torch
import torch.nn.functional as F
from emulation import blocks, load, overwrite, rounded, row_mean, silu_slope, store
from torch import nn

EPS = 1e-5


def rms_norm_plain(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def rms_norm_upcast(x, weight):
    return F.rms_norm(x.float(), weight.shape, weight.float(), EPS).to(x.dtype)


def add_rms_norm_plain(x, residual, weight):
    total = x + residual
    return rms_norm_plain(total, weight), total


def layer_norm_plain(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def _inverse_rms(x):
    return torch.rsqrt(row_mean(x.square()) + EPS)


def _through_rms(to_unit, unit, rstd):
    return rstd * (to_unit - unit * row_mean(to_unit * unit))


def _through_standardizing(to_unit, unit, rstd):
    return _through_rms(to_unit, unit, rstd) - rstd * row_mean(to_unit)


def _saved_rms(ctx, grad):
    g, x, weight, rstd = load(grad, *ctx.saved_tensors)
    return g, x * rstd, weight, rstd


class RMSNorm(torch.autograd.Function):
    """Rounds before the weight, as Llama does, and writes the input's gradient over the cotangent."""

    @staticmethod
    def forward(ctx, x, weight):
        rstd = _inverse_rms(x.float())
        ctx.save_for_backward(x, weight, rstd)
        return (x.float() * rstd).to(x.dtype) * weight

    @staticmethod
    def backward(ctx, grad):
        g, unit, weight, rstd = _saved_rms(ctx, grad)
        to_weight = (g * rounded(unit, grad)).sum(0).to(grad.dtype)
        to_x = _through_rms(rounded(g * weight, grad), unit, rstd)
        return overwrite(grad.contiguous(), to_x), to_weight


class RMSNormNarrowSum(RMSNorm):
    """Wrong: the weight's gradient is added up row by row in the op's dtype."""

    @staticmethod
    def backward(ctx, grad):
        g, unit, weight, rstd = _saved_rms(ctx, grad)
        to_weight = grad.new_zeros(weight.shape)
        for row in (g * unit).to(grad.dtype):
            to_weight += row
        return _through_rms(g * weight, unit, rstd).to(grad.dtype), to_weight


class RMSNormConstantScale(RMSNorm):
    """Wrong: takes the row's scale for a constant. The lost term shrinks with the root of the width."""

    @staticmethod
    def backward(ctx, grad):
        g, unit, weight, rstd = _saved_rms(ctx, grad)
        to_weight = (g * unit).sum(0).to(grad.dtype)
        return overwrite(grad.contiguous(), g * weight * rstd), to_weight


class RMSNormFromOutput(torch.autograd.Function):
    """Saves memory by recovering the normalized rows from the rounded output."""

    @staticmethod
    def forward(ctx, x, weight):
        rstd = _inverse_rms(x.float())
        out = (x.float() * rstd * weight.float()).to(x.dtype)
        ctx.save_for_backward(out, weight, rstd)
        return out

    @staticmethod
    def backward(ctx, grad):
        g, out, weight, rstd = load(grad, *ctx.saved_tensors)
        unit = out / weight
        return store(grad, _through_rms(g * weight, unit, rstd), (g * unit).sum(0))


class PlainRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(0.5 + torch.rand(width))

    def forward(self, x):
        return rms_norm_plain(x, self.weight)


class LeanRMSNorm(PlainRMSNorm):
    def forward(self, x):
        return RMSNormFromOutput.apply(x, self.weight)


class AddRMSNorm(torch.autograd.Function):
    """Each block of rows stores its share of the weight's gradient rounded; the shares are added wide."""

    @staticmethod
    def forward(ctx, x, residual, weight):
        total = x.float() + residual.float()
        rstd = _inverse_rms(total)
        out, total = store(x, total * rstd * weight.float(), total)
        ctx.save_for_backward(total, weight, rstd)
        return out, total

    @staticmethod
    def backward(ctx, grad, to_total):
        g, unit, weight, rstd = _saved_rms(ctx, grad)
        shares = torch.stack([(g[rows] * unit[rows]).sum(0) for rows in blocks(len(g), 16)])
        to_x = (_through_rms(g * weight, unit, rstd) + to_total.float()).to(grad.dtype)
        return to_x, to_x, rounded(shares, grad).sum(0).to(grad.dtype)


def _moments(x):
    mean = row_mean(x)
    return mean, _inverse_rms(x - mean)


def _layer_norm_forward(ctx, x, weight, bias, mean, rstd):
    ctx.save_for_backward(x, weight, mean, rstd)
    return ((x.float() - mean) * rstd * weight.float() + bias.float()).to(x.dtype)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        return _layer_norm_forward(ctx, x, weight, bias, *_moments(x.float()))

    @staticmethod
    def backward(ctx, grad):
        g, x, weight, mean, rstd = load(grad, *ctx.saved_tensors)
        unit = (x - mean) * rstd
        return store(grad, _through_standardizing(g * weight, unit, rstd), (g * unit).sum(0), g.sum(0))


class LayerNormNarrowStatistics(LayerNorm):
    """Keeps each row's mean and scale for backward in the op's dtype."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        mean, rstd = _moments(x.float())
        ctx.save_for_backward(x, weight, *store(x, mean, rstd))
        return ((x.float() - mean) * rstd * weight.float() + bias.float()).to(x.dtype)


class LayerNormPaddedVariance(LayerNorm):
    """Wrong: the lanes that pad a row to a power of two lose the mean too, and join the variance."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        width = x.shape[-1]
        lanes = F.pad(x.float(), (0, (1 << (width - 1).bit_length()) - width))
        mean = lanes.sum(-1, keepdim=True) / width
        rstd = torch.rsqrt((lanes - mean).square().sum(-1, keepdim=True) / width + EPS)
        return _layer_norm_forward(ctx, x, weight, bias, mean, rstd)


class LayerNormWholeBlocks(LayerNorm):
    """Wrong: the grid that sums the bias's gradient rounds down, and loses the rows past the last block."""

    @staticmethod
    def backward(ctx, grad):
        to_x, to_weight, _ = LayerNorm.backward(ctx, grad)
        return to_x, to_weight, grad[: len(grad) // 32 * 32].float().sum(0).to(grad.dtype)


def _group_norm_backward(ctx, grad, correction):
    g, x, weight, bias = load(grad, *ctx.saved_tensors)
    groups = x.reshape(len(x), ctx.groups, -1)
    variance, mean = torch.var_mean(groups, -1, correction=correction, keepdim=True)
    rstd = torch.rsqrt(variance + EPS)
    unit = ((groups - mean) * rstd).view(x.shape)
    g = g * silu_slope(unit * weight[:, None, None] + bias[:, None, None])
    to_unit = (g * weight[:, None, None]).reshape(groups.shape)
    to_x = _through_standardizing(to_unit, unit.view(groups.shape), rstd).view(x.shape)
    return *store(grad, to_x, (g * unit).sum((0, 2, 3)), g.sum((0, 2, 3))), None


class GroupNormSiLU(torch.autograd.Function):
    """Saves no statistics, and computes them again in backward."""

    @staticmethod
    def forward(ctx, x, weight, bias, groups):
        ctx.save_for_backward(x, weight, bias)
        ctx.groups = groups
        rows = x.float().reshape(len(x), groups, -1)
        mean, rstd = _moments(rows)
        unit = ((rows - mean) * rstd).view(x.shape)
        return F.silu(unit * weight.float()[:, None, None] + bias.float()[:, None, None]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return _group_norm_backward(ctx, grad, correction=0)


class GroupNormSiLUSampleVariance(GroupNormSiLU):
    """Wrong: backward's variance divides by n - 1."""

    @staticmethod
    def backward(ctx, grad):
        return _group_norm_backward(ctx, grad, correction=1)


class PlainNormAct(nn.GroupNorm):
    def reset_parameters(self):
        nn.init.uniform_(self.weight, 0.5, 1.5)
        nn.init.normal_(self.bias, std=0.2)

    def forward(self, x):
        return F.silu(super().forward(x))


class FusedNormAct(PlainNormAct):
    kernel = GroupNormSiLU

    def forward(self, x):
        return self.kernel.apply(x, self.weight, self.bias, self.num_groups)


class FusedNormActSampleVariance(FusedNormAct):
    kernel = GroupNormSiLUSampleVariance
