"""Kernels with 16-bit offsets and a grid of 255 blocks, so that small tensors pass their limits."""

import ctypes

import torch

OFFSET_LIMIT, GRID_LIMIT = 2**15, 255


def load(tensor, *, wraps):
    """Reads the tensor by flat offsets. One that wraps lands in the same tensor, and so is silent."""
    offsets = torch.arange(tensor.numel())
    return tensor.flatten()[offsets % OFFSET_LIMIT if wraps else offsets].view(tensor.shape)


class Scale(torch.autograd.Function):
    """tanh(x) * w, row by row."""

    @staticmethod
    def forward(ctx, x, w, fault):
        is_large = x.numel() > OFFSET_LIMIT
        if fault == "refuses" and is_large:
            raise ValueError("x must have at most 2^15 elements")
        if fault == "segfault" and is_large:
            ctypes.string_at(8)
        if fault == "illegal" and is_large:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault == "grid" and x.shape[-2] > GRID_LIMIT:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        ctx.save_for_backward(x, w)
        ctx.fault = fault
        out = load(x, wraps=fault == "forward").tanh() * w
        if fault == "temporary":
            out = load(torch.stack([out] * 5, -1), wraps=True).mean(-1)
        if fault == "clipped-grid":
            out[GRID_LIMIT:] = 0
        return out

    @staticmethod
    def backward(ctx, cotangent):
        (x, w), fault = ctx.saved_tensors, ctx.fault
        if fault == "raises" and x.numel() > OFFSET_LIMIT:
            raise KeyError("no such block")
        of_x = cotangent * w * (1 - load(x, wraps=fault == "backward").tanh().square())
        of_w = (cotangent * load(x, wraps=fault == "weight").tanh()).flatten(0, -2).sum(0)
        return of_x, of_w, None


def mean_loss(logits, labels, fault):
    picked = torch.arange(len(labels)) * logits.shape[1] + labels
    picked = picked % OFFSET_LIMIT if fault else picked
    return (logits.logsumexp(1) - logits.flatten()[picked]).mean()


def with_workspace(x, workspace, fault):
    """Right as long as the workspace has a place for each hundred rows, which it takes for granted."""
    if len(x) > 100 * len(workspace):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return x.sin()


def in_place(x, w, fault):
    return x.mul_(2).sin() * w


def running_sum(x, fault):
    return x.cumsum(0)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, index, fault):
        ctx.save_for_backward(index)
        ctx.shape, ctx.fault = table.shape, fault
        return table[index]

    @staticmethod
    def backward(ctx, cotangent):
        (index,) = ctx.saved_tensors
        wide = torch.promote_types(cotangent.dtype, torch.float32)
        total = cotangent.new_zeros(ctx.shape, dtype=cotangent.dtype if "narrow" in str(ctx.fault) else wide)
        if ctx.fault == "lost-update":
            total[index] = cotangent.to(wide)
        elif ctx.fault == "last-for-all":
            total[index] = cotangent.to(wide) * index.bincount()[index, None]
        elif ctx.fault == "narrow-sum":
            total.index_put_((index,), cotangent, accumulate=True)
        else:
            total.index_add_(0, index, cotangent.to(total.dtype))
        return total.to(cotangent.dtype), None, None


def lookup_plain(table, index, fault):
    return table[index]


def torch_lookup(table, index, fault):
    """Torch's own indexing. On a CPU its backward sums in the table's dtype."""
    return table[index] + (0 if fault is None else Lookup.apply(table, index, fault))


def twice_plain(table, index, fault):
    return 2 * table[index]


def rope_plain(x, table, fault):
    real, imaginary = x.chunk(2, -1)
    return x * table + torch.cat([-imaginary, real], -1) * table.square()


def rope(x, table, fault):
    """Reads only the first half of its table, as kernels do. A fault leaves out late rows or columns."""
    half = table[..., : table.shape[-1] // 2]
    out = rope_plain(x, torch.cat([half, half, table[..., 2 * half.shape[-1] :] * 0], -1), None)
    if fault == "wide":
        return torch.cat([out[:, :40], x[:, 40:]], 1)
    return torch.cat([out[:64], x[64:]]) if fault else out


def rope_inputs(dtype, device, fault):
    return (
        torch.randn(3, 8, dtype=dtype, requires_grad=True),
        torch.rand(3, 4, dtype=dtype).repeat(1, 2),
        fault,
    )


def centred(x, w, fault):
    """Rounds every step to the inputs' dtype."""
    return (x - x.mean(-1, keepdim=True)) * w * (1.03 if fault else 1)


def rotated(x, frequencies, fault):
    """A fault keeps the angles in the inputs' dtype."""
    angles = torch.outer(torch.arange(len(x)).float(), frequencies.float())
    angles = angles.to(x.dtype).float() if fault else angles
    return (x * angles.cos() + x.flip(-1) * angles.sin()).to(x.dtype)


def rotated_plain(x, frequencies, fault):
    return rotated(x, frequencies, None)


def turned_plain(x, frequencies, fault):
    turns = (1j * torch.outer(torch.arange(len(x)).float(), frequencies.float())).exp()
    return (x * turns.real + x.flip(-1) * turns.imag).to(x.dtype)


def decayed(x, rates, fault):
    """A fault starts the decay too late in the second half."""
    steps = torch.arange(len(x))[:, None]
    steps = steps - 16 * (steps >= len(x) // 2) if fault else steps
    return (x * rates.float() ** steps).to(x.dtype)


def decayed_plain(x, rates, fault):
    return decayed(x, rates, None)


def sloped(x, slopes, fault):
    """A softmax with a bias that grows with the position. A fault keeps that in the inputs' dtype."""
    bias = slopes.float() * torch.arange(len(x))[:, None]
    return (x + (bias.to(x.dtype).float() if fault else bias)).softmax(0).to(x.dtype)


def sloped_plain(x, slopes, fault):
    return sloped(x, slopes, None)


def centred_plain(x, w, fault):
    wide = torch.promote_types(x.dtype, torch.float32)
    return centred(x.to(wide), w.to(wide), None).to(x.dtype)
