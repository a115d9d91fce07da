"""Proximal policy optimization on a contextual bandit."""

import torch
from torch import nn


class ClippedObjective(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_prob, old_log_prob, advantage, clip):
        ratio = (log_prob - old_log_prob).exp()
        ctx.save_for_backward(ratio, advantage)
        ctx.clip = clip
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()

    @staticmethod
    def backward(ctx, grad):
        ratio, advantage = ctx.saved_tensors
        active = (ratio - 1).abs() <= ctx.clip
        return -grad * ratio * advantage * active / len(ratio), None, None, None


def main():
    torch.manual_seed(3)
    payoff = torch.randn(8, 5)
    policy = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 5))
    opt = torch.optim.Adam(policy.parameters(), lr=1e-2)
    for rollout in range(3):
        states = torch.randn(96, 8)
        with torch.no_grad():
            behaviour = torch.distributions.Categorical(logits=policy(states))
            actions = behaviour.sample()
            old_log_prob = behaviour.log_prob(actions)
            rewards = (states @ payoff).gather(1, actions[:, None])[:, 0]
            advantage = (rewards - rewards.mean()) / rewards.std()
        for _ in range(10):
            current = torch.distributions.Categorical(logits=policy(states))
            loss = ClippedObjective.apply(current.log_prob(actions), old_log_prob, advantage, 0.2)
            opt.zero_grad()
            (loss - 0.01 * current.entropy().mean()).backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
            opt.step()
        print(f"rollout {rollout}: reward {rewards.mean():.3f}")


if __name__ == "__main__":
    main()
