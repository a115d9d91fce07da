import torch


def halved_gradient(x, scale=1.0):
    y = scale * x.sin()
    return (y + y.detach()) / 2


def plain(x, scale=1.0):
    return scale * x.sin()


def pool(batch, index, weights, power, dtype, label):
    return (torch.cat(batch["features"])[index].to(dtype) * weights * batch["mask"]) ** power


def square_matrix(dtype, device, n):
    return (torch.randn(n, n, dtype=dtype, device=device) + n * torch.eye(n)).requires_grad_()
