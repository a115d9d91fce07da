"""What a GPU kernel does with memory, in plain torch: it loads to float32, and rounds when it stores."""

import torch


def load(*tensors):
    return [tensor.float() for tensor in tensors]


def store(like, *values):
    return tuple(value.to(like.dtype) for value in values)


def rounded(value, like):
    """A float32 value after a trip through a buffer, or a tensor core, of the op's dtype."""
    return value.to(like.dtype).float()


def overwrite(buffer, value):
    """Stores through a raw pointer, so that autograd's version counter sees nothing."""
    buffer.data.copy_(value)
    return buffer


def blocks(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def row_mean(x):
    return x.mean(-1, keepdim=True)


def silu_slope(x):
    gate = torch.sigmoid(x)
    return gate * (1 + x * (1 - gate))
