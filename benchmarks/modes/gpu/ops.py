"""A gate, a * b / (1 + a * a), as Triton kernels behind custom ops, with all that the five modes need."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit
def forward_kernel(a_ptr, b_ptr, out_ptr, count, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    a = tl.load(a_ptr + at, mask=inside, other=0.0)
    b = tl.load(b_ptr + at, mask=inside, other=0.0)
    if not WIDE:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    tl.store(out_ptr + at, a * b / (1 + a * a), mask=inside)


@triton.jit
def backward_kernel(a_ptr, b_ptr, g_ptr, da_ptr, db_ptr, count, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    a = tl.load(a_ptr + at, mask=inside, other=0.0)
    b = tl.load(b_ptr + at, mask=inside, other=0.0)
    g = tl.load(g_ptr + at, mask=inside, other=0.0)
    if not WIDE:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
        g = g.to(tl.float32)
    below = 1 + a * a
    tl.store(da_ptr + at, g * b * (1 - a * a) / (below * below), mask=inside)
    tl.store(db_ptr + at, g * a / below, mask=inside)


def launch(kernel, inputs, outputs):
    count = outputs[0].numel()
    tensors = [*(tensor.contiguous() for tensor in inputs), *outputs]
    kernel[(triton.cdiv(count, BLOCK),)](*tensors, count, WIDE=inputs[1].dtype == torch.float64, BLOCK=BLOCK)


@torch.library.custom_op("modes_gpu::gate", mutates_args=())
def gate_op(a: Tensor, b: Tensor, faulty: bool) -> Tensor:
    out = b.new_empty(b.shape)
    launch(forward_kernel, (a, b), (out,))
    return out


@gate_op.register_fake
def _(a, b, faulty):
    # The planted fault: this promises a transposed output, and the kernel writes a contiguous one.
    return b.new_empty(b.shape[::-1]).T if faulty else b.new_empty(b.shape)


@torch.library.custom_op("modes_gpu::gate_backward", mutates_args=())
def gate_backward(a: Tensor, b: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    gradients = b.new_empty(b.shape), b.new_empty(b.shape)
    launch(backward_kernel, (a, b, g), gradients)
    return gradients


@gate_backward.register_fake
def _(a, b, g):
    return b.new_empty(b.shape), b.new_empty(b.shape)


def batch_first(info, in_dims, tensors):
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=False)
    ]


@gate_op.register_vmap
def _(info, in_dims, a, b, faulty):
    return gate_op(*batch_first(info, in_dims, (a, b)), faulty), 0


@gate_backward.register_vmap
def _(info, in_dims, a, b, g):
    return gate_backward(*batch_first(info, in_dims, (a, b, g))), (0, 0)


class Gate(torch.autograd.Function):
    """Adds the jvp, which a custom_op cannot have."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a, b, faulty):
        return gate_op(a, b, faulty)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx, g):
        with torch.no_grad():
            return *gate_backward(*ctx.saved_tensors, g), None

    @staticmethod
    def jvp(ctx, da, db, _):
        a, b = ctx.saved_tensors
        return gate_backward(a, b, da)[0] + gate_backward(a, b, db)[1]


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])


gate_op.register_autograd(
    lambda ctx, g: (*gate_backward(*ctx.saved_tensors, g), None), setup_context=save_inputs
)


def gate(a, b, faulty):
    # Dynamo does not trace a Function that has a jvp.
    return gate_op(a, b, faulty) if torch.compiler.is_compiling() else Gate.apply(a, b, faulty)
