"""Inputs for the kernels that assume something of them."""

import torch
from torch.nn.functional import logsigmoid


def _checked(tensor, dtype, device):
    return tensor.to(device, dtype).requires_grad_()


def rope(dtype, device, batch, time, heads, width):
    """Each sample starts at a position of its own, and both halves of a table hold the same angles."""
    q, k = (torch.randn(batch, time, count, width).transpose(1, 2) for count in (heads, heads // 2))
    positions = torch.arange(time) + torch.randint(1000, (batch, 1))
    frequencies = 10_000 ** -(torch.arange(0, width, 2) / width)
    angles = positions[..., None] * frequencies.repeat(2)
    tables = angles.cos().to(device, dtype), angles.sin().to(device, dtype)
    return _checked(q, dtype, device), _checked(k, dtype, device), *tables


def distributions(dtype, device, rows, classes):
    """Log-probabilities to train, and probabilities to match."""
    student, teacher = torch.randn(2, rows, classes)
    return _checked(student.log_softmax(-1), dtype, device), teacher.softmax(-1).to(device, dtype)


def recurrence(dtype, device, count, shape):
    """That many tensors, and then the logarithm of a decay between 0 and 1."""
    tensors = [*(torch.randn(shape) for _ in range(count)), logsigmoid(torch.randn(shape) + 2)]
    return [_checked(tensor, dtype, device) for tensor in tensors]
