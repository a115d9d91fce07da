"""Ops with padding, ties, wide vocabularies and compilers. `slip` turns each one's mistake on."""

import os

import torch
import torch.nn.functional as F


class _Formula(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, backward, *inputs):
        ctx.save_for_backward(*inputs)
        ctx.formula = backward
        return forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return None, None, *ctx.formula(g, *ctx.saved_tensors)


def with_backward(forward, backward, *inputs):
    return _Formula.apply(forward, backward, *inputs)


def _padded(rows, width, dtype):
    x = torch.randn(rows, width, dtype=torch.float64)
    x[-1] = 0
    return (x.to(dtype).requires_grad_(),)


def padded(dtype, device):
    return _padded(3, 5, dtype)


def large_padded(dtype, device):
    return _padded(300, 64, dtype)


def _tied(rows, dtype):
    x = torch.randn(rows, 6, dtype=torch.float64)
    x[:, 1] = x[:, 4] = x.amax(1) + 1
    return (x.to(dtype).requires_grad_(),)


def tied(dtype, device):
    return _tied(3, dtype)


def large_tied(dtype, device):
    return _tied(4_000, dtype)


def unit_length(x, slip=None):
    def backward(g, x):
        length = x.norm(dim=-1, keepdim=True).clamp_min(0 if slip == "no floor" else 1e-8)
        along = x * (g * x).sum(-1, keepdim=True) / length**2
        return ((g - along * (0.9 if slip == "projection" else 1)) / length,)

    return with_backward(lambda x: F.normalize(x, dim=-1, eps=1e-8), backward, x)


def root_plus_one(x):
    return torch.cat([x.abs().sqrt().flatten() + 1, x.flatten()])


def peak(x, slip=None):
    def backward(g, x):
        winners = (x == x.amax(1, keepdim=True)).to(x.dtype)
        shares = {
            None: winners / winners.sum(1, keepdim=True),
            "first": winners * (winners.cumsum(1) == 1),
            "all": winners,
        }
        return (g[:, None] * shares[slip],)

    return with_backward(lambda x: x.amax(1), backward, x)


def smoothed_loss(x, slip=None):
    target = torch.arange(len(x))

    def backward(g, x):
        wanted = 0.9 * F.one_hot(target, x.shape[1]).to(x.dtype) + (0 if slip else 0.1 / x.shape[1])
        return (g * (x.softmax(1) - wanted) / len(x),)

    return with_backward(lambda x: F.cross_entropy(x, target, label_smoothing=0.1), backward, x)


def _scaling_gradients(factor):
    """A compiler whose forward is right and whose backward is off by this factor."""

    def backend(graph, example_inputs):
        return lambda *args: [with_backward(torch.clone, lambda g, _: (factor * g,), y) for y in graph(*args)]

    return backend


@torch.compile(backend=_scaling_gradients(1.1))
def miscompiled(x):
    return x.tanh() * x


@torch.compile(backend="aot_eager", fullgraph=True)
def whole_graph(x):
    return x.tanh() * x


def branching(x):
    return torch.cond(x.sum() > 100, torch.sin, torch.cos, (x,))


def aborts_under_vmap(x):
    def native(formula, *tensors):
        if "Batched" in str(torch._C._dispatch_keys(tensors[0])):
            os.abort()
        return formula(*tensors)

    return with_backward(
        lambda x: native(torch.sin, x), lambda g, x: (native(lambda g, x: g * x.cos(), g, x),), x
    )


def recomputes_dropout(x):
    return with_backward(lambda x: F.dropout(x, 0.5), lambda g, x: (F.dropout(g, 0.5),), x)


def steep_cube(x):
    return with_backward(lambda x: x**3, lambda g, x: (g * 3.3 * x**2,), x)


def three_stages(x):
    hidden = x.tanh()
    hidden = steep_cube(hidden)
    return hidden.exp()


def nan_behind_where(x):
    root = x.sqrt()
    return torch.where(x > 0, root, 0).cos()


def abs_ignoring_strides(x):
    def dense(x):
        return x.as_strided(x.shape, (x.shape[1], 1))

    return with_backward(lambda x: dense(x).abs(), lambda g, x: (g * dense(x).sign(),), x)


def one_entry_off(x):
    """Takes float32 only, and its sum is so noisy that one entry drowns in a projection."""
    if x.dtype != torch.float32:
        raise TypeError("only float32 is supported")

    def backward(g, x):
        gradient = g[:, None] * x.cos()
        gradient[7, 3] += 0.3 * g[7]
        return (gradient,)

    return with_backward(lambda x: x.sin().sum(1), backward, x)


def perspective(points, matrix):
    moved = F.pad(points, (0, 1), value=1.0) @ matrix.T
    return moved[:, :-1] / moved[:, -1:]


def _gated_norm(x, weight, gate):
    return F.layer_norm(x, x.shape[-1:], weight) * F.silu(gate)


def _attention(x, weight, gate):
    return (x * weight @ gate.T / 3).softmax(-1) @ gate


def _loss(x, weight, gate):
    return F.cross_entropy(x * weight + gate.tanh(), torch.arange(len(x)), reduction="none")


BLOCKS = {"gated norm": _gated_norm, "attention": _attention, "loss": _loss}


def block(x, weight, gate, kind, faulty=0, factor=1.0):
    """Computes in 32 bits or more, as fused kernels do, and multiplies one input's gradient by `factor`."""
    inputs = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in (x, weight, gate)]
    inputs[faulty] = with_backward(torch.clone, lambda g, _: (factor * g,), inputs[faulty])
    return BLOCKS[kind](*inputs).to(x.dtype)


def refuses_modes(x):
    if torch._C._len_torch_dispatch_stack():
        raise RuntimeError("no dispatch mode is supported")
    return x.sin()
