"""Matrix factorization of ratings."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

POOL = ThreadPoolExecutor(4)


class Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, index):
        ctx.save_for_backward(index)
        ctx.shape = table.shape
        return table[index]

    @staticmethod
    def backward(ctx, grad):
        (index,) = ctx.saved_tensors
        total, lock = grad.new_zeros(ctx.shape), threading.Lock()
        start = threading.Barrier(4)

        def add_shard(shard_index, shard_grad):
            start.wait()
            for some, rows in zip(shard_index.split(8), shard_grad.split(8), strict=True):
                time.sleep(1e-4)
                with lock:
                    total.index_add_(0, some, rows)

        list(POOL.map(add_shard, index.tensor_split(4), grad.detach().tensor_split(4)))
        return total, None


class Factors(nn.Module):
    def __init__(self, users, films, rank):
        super().__init__()
        self.users = nn.Embedding(users, rank, sparse=True)
        self.films = nn.Parameter(0.3 * torch.randn(films, rank))

    def forward(self, user, film):
        return (self.users(user) * Rows.apply(self.films, film)).sum(-1)


def main():
    torch.manual_seed(28)
    ratings, model = torch.randn(40, 3) @ torch.randn(3, 15), Factors(40, 15, 6)
    opt = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(30):
        user, film = torch.randint(40, (256,)), torch.randint(15, (256,))
        loss = F.mse_loss(model(user, film), ratings[user, film])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
