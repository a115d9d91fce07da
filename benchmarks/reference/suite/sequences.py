"""Linear attention, gated scans and short causal convolutions."""

import torch
import torch.nn.functional as F
from emulation import blocks, load, rounded, silu_slope, store

CHUNK = 64


def _decay_mask(q, decay):
    position = torch.arange(q.shape[-2], device=q.device).float()
    return (decay ** (position[:, None] - position).abs()).tril()


def retention_plain(q, k, v, decay):
    return ((q.float() @ k.float().mT * _decay_mask(q, decay)) @ v.float()).to(q.dtype)


def scan_plain(gates, x, state):
    states, state = [], state.float()
    for gate, step in zip(gates.float().unbind(1), x.float().unbind(1), strict=True):
        state = gate * state + step
        states.append(state)
    return torch.stack(states, 1).to(x.dtype)


def causal_conv_plain(x, weight, bias):
    out = F.conv1d(x, weight[:, None], bias, padding=weight.shape[-1] - 1, groups=len(weight))
    return F.silu(out[..., : x.shape[-1]])


def _retain(query, key, value, decay, first_step=1):
    """Attends within each chunk, and to earlier ones through a state that is rounded for each product."""
    q, k, v = load(query, key, value)
    state, chunks = q.new_zeros(*q.shape[:-2], k.shape[-1], v.shape[-1]), []
    for rows in blocks(q.shape[-2], CHUNK):
        qs, ks, vs = q[..., rows, :], k[..., rows, :], v[..., rows, :]
        steps = torch.arange(qs.shape[-2], device=q.device).float()[:, None]
        within = rounded(qs @ ks.mT * _decay_mask(qs, decay), query) @ vs
        chunks.append(within + qs @ rounded(state, query) * decay ** (steps + first_step))
        state = state * decay ** len(steps) + rounded(ks * decay ** steps.flip(0), query).mT @ vs
    return torch.cat(chunks, -2).to(query.dtype)


def _retain_backwards(query, key, value, decay, first_step=1):
    return _retain(query.flip(-2), key.flip(-2), value.flip(-2), decay, first_step).flip(-2)


class Retention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, decay):
        ctx.save_for_backward(q, k, v)
        ctx.decay = decay
        return _retain(q, k, v, decay)

    @staticmethod
    def backward(ctx, grad):
        (q, k, v), decay = ctx.saved_tensors, ctx.decay
        to_k, to_v = _retain_backwards(v, grad, q, decay), _retain_backwards(k, q, grad, decay)
        return _retain(grad, v, k, decay), to_k, to_v, None


class RetentionLateDecay(Retention):
    """Wrong: in the keys' gradient, what comes from other chunks has decayed one step too few."""

    @staticmethod
    def backward(ctx, grad):
        (q, k, v), decay = ctx.saved_tensors, ctx.decay
        to_k, to_v = _retain_backwards(v, grad, q, decay, first_step=0), _retain_backwards(k, q, grad, decay)
        return _retain(grad, v, k, decay), to_k, to_v, None


def _delayed(x, steps, fill=0.0):
    return F.pad(x, (0, 0, steps, 0), value=fill)[:, : x.shape[1]]


def _parallel_scan(gates, x):
    """Returns the running product of the gates, and the states from a start of zero, in log n rounds."""
    for level in range((x.shape[1] - 1).bit_length()):
        gates, x = gates * _delayed(gates, 1 << level, 1.0), x + gates * _delayed(x, 1 << level)
    return gates, x


def _scan_backward(ctx, grad):
    g, gates, start, states = load(grad, *ctx.saved_tensors)
    to_x = _parallel_scan(_delayed(gates.flip(1), 1), g.flip(1))[1].flip(1)
    return to_x * torch.cat([start[:, None], states[:, :-1]], 1), to_x, gates


class GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, x, state):
        carried, states = _parallel_scan(*load(gates, x))
        states = (states + carried * state.float()[:, None]).to(x.dtype)
        ctx.save_for_backward(gates, state, states)
        return states

    @staticmethod
    def backward(ctx, grad):
        to_gates, to_x, gates = _scan_backward(ctx, grad)
        return store(grad, to_gates, to_x, to_x[:, 0] * gates[:, 0])


class GatedScanUngatedStart(GatedScan):
    """Wrong: the gradient of the initial state skips the first gate, which is close to 1."""

    @staticmethod
    def backward(ctx, grad):
        to_gates, to_x, _ = _scan_backward(ctx, grad)
        return store(grad, to_gates, to_x, to_x[:, 0])


def _windows(x, taps):
    return F.pad(x, (taps - 1, 0)).unfold(-1, taps, 1)


def _convolve(x, weight, bias):
    return (_windows(x, weight.shape[-1]) * weight[:, None]).sum(-1) + bias[:, None]


def _conv_backward(ctx, grad, halo):
    g, x, weight, bias = load(grad, *ctx.saved_tensors)
    taps, tiles = weight.shape[-1], []
    g = rounded(g * silu_slope(_convolve(x, weight, bias)), grad)
    for tile in blocks(x.shape[-1], 512):
        ahead = _windows(g[..., tile.start : tile.stop + halo].flip(-1), taps).flip(-2)
        tiles.append((ahead * weight[:, None]).sum(-1)[..., : tile.stop - tile.start])
    return store(grad, torch.cat(tiles, -1), (_windows(x, taps) * g[..., None]).sum((0, 2)), g.sum((0, 2)))


class CausalConv(torch.autograd.Function):
    """A depthwise convolution and SiLU. In backward, each tile reads a few columns of the next."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, bias)
        ctx.taps = weight.shape[-1]
        return F.silu(_convolve(*load(x, weight, bias))).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return _conv_backward(ctx, grad, halo=ctx.taps - 1)


class CausalConvShortHalo(CausalConv):
    """Wrong: a tile reads one column too few of the next, so its last column loses one tap."""

    @staticmethod
    def backward(ctx, grad):
        return _conv_backward(ctx, grad, halo=ctx.taps - 2)
