"""Ops that are right in eager reverse mode. Each takes a `fault` that breaks one other mode, or None."""

import ctypes
import random

import torch
from torch.autograd import Function


class Gate(Function):
    """tanh(x) * w, with w along the last axis. It supports every transform."""

    @staticmethod
    def forward(x, w, fault):
        return x.tanh() * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, w, ctx.fault = inputs
        ctx.save_for_backward(x, w)
        ctx.set_materialize_grads(ctx.fault != "none-tangent")
        if ctx.fault != "unsaved":
            ctx.save_for_forward(x, w)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        if ctx.fault == "unpacks-twice":
            w = ctx.saved_tensors[1]
        return grad * w * (1 - x.tanh() ** 2), (grad * x.tanh()).sum_to_size(w.shape), None

    @staticmethod
    def jvp(ctx, dx, dw, _):
        x, w = ctx.saved_tensors
        through_x, through_w = dx * w * (1 - x.tanh() ** 2), dw * x.tanh()
        if ctx.fault == "one-entry":
            through_x.view(-1)[5] *= 1.01
        if ctx.fault == "cross-term":
            return through_x + through_w + dx * dw
        return through_x if ctx.fault == "missing-term" else through_x + through_w

    @staticmethod
    def vmap(info, in_dims, x, w, fault):
        def batch_first(tensor, dim):
            if dim is None:
                assert fault != "refuses-unbatched", "batch both inputs"
                return tensor if fault == "ignores-none" else tensor.expand(info.batch_size, *tensor.shape)
            return tensor if fault == "ignores-dim" else tensor.movedim(dim, 0)

        x, w = batch_first(x, in_dims[0]), batch_first(w, in_dims[1])
        w = w[:1] if fault == "first-sample" else w
        return Gate.apply(x, w[:, None, :], None), 0


class Project(Function):
    """x @ w, with neither a jvp nor a vmap rule."""

    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x, w)
        ctx.fault, ctx.address = fault, w.data_ptr()
        ctx.scale = 1.25 if fault == "scaled" and torch.is_autocast_enabled(x.device.type) else 1
        return (x @ w).half() if fault == "half" and torch.is_autocast_enabled(x.device.type) else x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        if ctx.fault != "mixes":
            x, w = x.to(grad.dtype), w.to(grad.dtype)
        if ctx.fault == "address" and w.data_ptr() != ctx.address:
            return grad @ w.T, None, None
        return ctx.scale * grad @ w.T, x.T @ grad, None


def under_own_autocast(x, w, fault):
    with torch.autocast(x.device.type, torch.bfloat16):
        return Project.apply(x, w, fault)


class Overwriting(Function):
    """x * w, with a backward that reuses its cotangent and its saved input, and a jvp."""

    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x, w)
        ctx.save_for_forward(x, w)
        ctx.fault = fault
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        of_w = x.data.mul_(grad).sum(0)
        return grad.contiguous().mul_(w), of_w, None

    @staticmethod
    def jvp(ctx, dx, dw, _):
        x, w = ctx.saved_tensors
        return dx * w + (0 if ctx.fault else dw * x)


def crashing(x, w, fault):
    if torch.is_autocast_enabled("cpu"):
        ctypes.string_at(0)
    return x * w


def dropped(x, w, fault):
    own = {"generator": torch.Generator().manual_seed(random.getrandbits(32))} if fault else {}
    return x * w * (torch.rand(x.shape, **own) < 0.7)


class Rectify(Function):
    """relu(x) * w. At zero its jvp takes the other side than its backward, which is as right."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, w, fault):
        return x.relu() * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.slope = 1.1 if inputs[2] else 1

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w * (x > 0), (grad * x.relu()).sum(0), None

    @staticmethod
    def jvp(ctx, dx, dw, _):
        x, w = ctx.saved_tensors
        return ctx.slope * dx * w * (x >= 0) + dw * x.relu()


def detached_tangent(x, w, fault):
    """Like a custom_op, it hides its work from forward mode unless an input requires grad."""
    return x * w if x.requires_grad or w.requires_grad else x.detach() * w.detach()


def cancelling(x, w, fault):
    """Distances by a product, which loses most of its digits in 16 bits, and then a kink."""
    x, w = x + 8, w.T + 8
    return ((x * x).sum(1, keepdim=True) + (w * w).sum(1) - 2 * x @ w.T - 8).relu()


def fused_under_autocast(x, w, fault):
    """Centres x after a shift. Under autocast it keeps its steps in float32, as a compiler would."""
    if not torch.is_autocast_enabled("cpu"):
        return ((x + 20) - (x + 20).mean(-1, keepdim=True)), w * w
    w = w + 0.12 * (w - w.detach()) if fault else w
    return (x.float() - x.float().mean(-1, keepdim=True)).to(x.dtype), w * w


def validated(x, w, fault):
    """Differences of large products, with weights that it checks. Under autocast a fault doubles them."""
    weights = w.float().softmax(0)
    assert (weights.sum() - 1).abs() < 1e-6
    factor = 2 if fault and torch.is_autocast_enabled("cpu") else 1
    return x @ (torch.eye(4) - torch.eye(4).roll(1, 0)), factor * weights


def guarded(x, w, fault):
    factor = 2 if fault == "branch" and torch.compiler.is_compiling() else 1
    return factor * x.sin() * w


@torch.library.custom_op("modes_tests::scale", mutates_args=())
def scale(x: torch.Tensor, w: torch.Tensor, fault: str) -> torch.Tensor:
    return x * w


@scale.register_fake
def _(x, w, fault):
    if fault == "strides":
        return x.new_empty(x.shape[::-1]).T
    return x.new_empty(3, 4) if fault == "fixed-shape" else torch.empty_like(x)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.fault = inputs[2]


def _backward(ctx, grad):
    x, w = ctx.saved_tensors
    if ctx.fault == "raw-backward":
        grad = torch.from_numpy(grad.detach().numpy().copy())
    return grad * w, (grad * x).sum(0), None


scale.register_autograd(_backward, setup_context=_save)
gate, project, rectify, overwriting = Gate.apply, Project.apply, Rectify.apply, Overwriting.apply
