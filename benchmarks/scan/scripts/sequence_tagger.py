"""A bidirectional tagger, with rare tags weighted up."""

import torch
import torch.nn.functional as F
from torch import nn


class TokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, tags):
        log_p = logits.log_softmax(-1)
        ctx.save_for_backward(log_p, tags)
        return -log_p.gather(1, tags[:, None])[:, 0]

    @staticmethod
    def backward(ctx, grad):
        log_p, tags = ctx.saved_tensors
        return (log_p.exp() - F.one_hot(tags, log_p.shape[1])) * grad[0], None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16)
        self.rnn = nn.LSTM(16, 20, batch_first=True, bidirectional=True)
        self.head = nn.Linear(40, 5)

    def forward(self, words):
        return self.head(self.rnn(self.embed(words))[0])


def main():
    torch.manual_seed(6)
    tag_of = torch.multinomial(torch.tensor([6.0, 2, 1, 1, 1]), 40, replacement=True)
    importance, model = torch.tensor([0.8, 1.0, 1.2, 1.2, 1.2]), Tagger()
    opt = torch.optim.RMSprop(model.parameters(), lr=5e-3)
    for step in range(30):
        words = torch.randint(40, (8, 10))
        tags = tag_of[words].flatten()
        losses = TokenLoss.apply(model(words).flatten(0, 1), tags)
        loss = (losses * importance[tags]).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
