"""Skip-gram word vectors with negative sampling."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

POOL = ThreadPoolExecutor(4)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, words):
        ctx.save_for_backward(words)
        ctx.shape = table.shape
        return table[words]

    @staticmethod
    def backward(ctx, grad):
        (words,) = ctx.saved_tensors
        total, start = grad.new_zeros(ctx.shape), threading.Barrier(4)

        def add_shard(shard_words, shard_grad):
            start.wait()
            for some, rows in zip(shard_words.split(4), shard_grad.split(4), strict=True):
                updated = total.index_add(0, some, rows)
                time.sleep(1e-4)
                total[some] = updated[some]

        list(POOL.map(add_shard, words.tensor_split(4), grad.detach().tensor_split(4)))
        return total, None


class SkipGram(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.centre = nn.Parameter(0.3 * torch.randn(words, width))
        self.context = nn.Embedding(words, width)

    def forward(self, centre, others):
        return (self.context(others) * Lookup.apply(self.centre, centre)[:, None]).sum(-1)


def main():
    torch.manual_seed(18)
    model, frequency = SkipGram(2000, 32), 1 / torch.arange(1.0, 2001)
    opt = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(30):
        centre = torch.multinomial(frequency, 256, replacement=True)
        others = torch.cat([(centre[:, None] + 1) % 2000, torch.randint(2000, (256, 3))], 1)
        loss = -F.logsigmoid(model(centre, others) * torch.tensor([1, -1, -1, -1])).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
