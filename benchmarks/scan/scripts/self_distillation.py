"""Two views of each sample, a student, and a teacher that is its moving average."""

import copy
import random

import torch
from torch import nn


class Cosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        wide = torch.promote_types(a.dtype, torch.float32)
        a_length, b_length = (t.to(wide).norm(dim=1, keepdim=True) for t in (a, b))
        a_unit, b_unit = a / a_length, b / b_length
        cosine = (a_unit * b_unit).sum(1, keepdim=True)
        ctx.save_for_backward(a_unit.to(a.dtype), b_unit.to(b.dtype), a_length, b_length, cosine)
        return cosine[:, 0].clone()

    @staticmethod
    def backward(ctx, grad):
        a_unit, b_unit, a_length, b_length, cosine = ctx.saved_tensors
        to_a = grad[:, None] * (b_unit - cosine * a_unit) / a_length
        if not ctx.needs_input_grad[1]:
            return to_a, None
        return to_a, grad[:, None] * (a_unit - cosine * b_unit) / b_length


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 40), nn.BatchNorm1d(40), nn.ReLU(inplace=True), nn.Linear(40, outputs)
    )


def augment(x):
    return x * random.uniform(0.7, 1.3) + 0.3 * torch.randn_like(x)


def main():
    torch.manual_seed(30)
    random.seed(30)
    student, predictor = mlp(18, 16), mlp(16, 16)
    teacher = copy.deepcopy(student).requires_grad_(False)
    opt = torch.optim.SGD([*student.parameters(), *predictor.parameters()], lr=0.1, momentum=0.9)
    for step in range(30):
        x = torch.randn(24, 18)
        first, second = augment(x), augment(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            there = Cosine.apply(predictor(student(first)), teacher(second))
            back = Cosine.apply(predictor(student(second)), teacher(first))
        loss = 2 - there.mean() - back.mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
