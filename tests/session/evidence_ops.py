"""Ops whose faults lie where a check could quietly give up. With no `fault`, each is its own correct twin."""

import ctypes

import torch
import torch.nn.functional as F

FACTORS = {  # on the gradients of x and w
    "slightly-off": (1.001, 1),
    "reversed": (-0.5, 1),
    "nan-once": (torch.nan, 1),
    "nan-and-doubled": (torch.nan, 2),
    "nan-twice": (torch.nan, torch.nan),
}


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, fault):
        if fault == "refuses-bfloat16" and x.dtype == torch.bfloat16:
            raise TypeError("x must be float32")
        if fault == "refuses-odd" and len(x) % 2:
            raise ValueError("the rows must come in pairs")
        if fault == "refuses-strides" and not x.is_contiguous():
            raise ValueError("x must be contiguous")
        ctx.strided = not x.is_contiguous()
        if fault in ("reads-dense", "reads-dense-and-clips"):
            x = x.as_strided(x.shape, (x.shape[1], 1))
        ctx.save_for_backward(x, w)
        ctx.fault = fault
        return x * w

    @staticmethod
    def backward(ctx, g):
        (x, w), fault = ctx.saved_tensors, ctx.fault
        if fault == "mixes-dtypes":
            return g @ torch.diag(w.float()), (g * x).sum(0), None
        if fault == "lacks-bfloat16" and g.dtype == torch.bfloat16:
            raise RuntimeError("\"gain_backward\" not implemented for 'BFloat16'")
        if fault == "pairs-rows":
            g = g.reshape(-1, 2, g.shape[1]).flatten(0, 1)
        if fault == "views-cotangent":
            g = g.view(-1).view_as(g)
        if fault == "lacks-strides" and not g.is_contiguous():
            raise RuntimeError("a strided grad_output is not supported")
        if fault == "needs-dense-input":
            assert not ctx.strided
        if fault == "normalises":
            g = g / g.norm() * g.norm()
        if fault == "reads-dense-and-clips" and not ctx.needs_input_grad[1]:
            g = g.clamp(-1, 1)
        of_x, of_w = FACTORS.get(fault, (1, 1))
        return of_x * g * w, of_w * (g * x).sum(0), None


def gain_plain(x, w, fault):
    return x * w


def frees_scratch(x, w, fault):
    scratch = x.detach().clone()
    scratch.untyped_storage().resize_(0)
    scratch.untyped_storage().resize_(x.untyped_storage().nbytes())
    if fault:
        ctypes.string_at(w.data_ptr() + w.nbytes, 1)
    return x * w


def needs_torchs_allocator(x, w, fault):
    if fault and not x.new_zeros(1).untyped_storage().resizable():
        raise RuntimeError("foreign memory")
    return x * w


def head_inputs(dtype, device):
    x, w = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in ((3, 4), (4, 2)))
    return x, w, torch.tensor([-100, 0, 1], device=device)


def head(x, w, labels):
    """Multiplies an ignored row's loss by zero, which is right for all finite inputs."""
    losses = F.cross_entropy(x @ w, labels.clamp(min=0), reduction="none")
    return (losses * (labels >= 0)).sum()


def head_plain(x, w, labels):
    return F.cross_entropy(x @ w, labels, reduction="sum")


def soft_maximum(x, w, fault):
    weights = x.softmax(-1)
    return ((weights * x).sum(-1) * 0 if fault else 0) + (weights * w).sum(-1)


def soft_maximum_plain(x, w, fault):
    return (x.softmax(-1) * w).sum(-1)
