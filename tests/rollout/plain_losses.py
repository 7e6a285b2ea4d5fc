"""RLOO's and PPO's on-policy losses over episodes of several turns. They share no code with Covey.

Each argument has an entry for each episode, over the policy's own tokens. A reply is no step, so the token after it
follows straight on the one before it.
"""

import statistics

import torch

PPO = {"num_ppo_epochs": 1, "gamma": 0.9, "lam": 0.8, "vf_coef": 0.5}


def rloo(logprobs, reference_logprobs, scores, beta):
    """In groups of four."""
    now, reference = (torch.stack([row.sum() for row in rows]) for rows in (logprobs, reference_logprobs))
    rewards = (torch.tensor(scores) - beta * (now - reference)).detach().view(-1, 4)
    baselines = (rewards.sum(dim=1, keepdim=True) - rewards) / 3
    return -((rewards - baselines).flatten() * now).mean()


def ppo(logprobs, reference_logprobs, values, scores, beta):
    advantages = []
    for now, reference, value, score in zip(logprobs, reference_logprobs, values, scores, strict=True):
        rewards = (-beta * (now - reference)).tolist()
        rewards[-1] += score
        value = [*value.tolist(), 0.0]
        deltas = [reward + PPO["gamma"] * value[t + 1] - value[t] for t, reward in enumerate(rewards)]
        decay = PPO["gamma"] * PPO["lam"]
        advantages += [sum(decay**k * d for k, d in enumerate(deltas[t:])) for t in range(len(deltas))]

    returns = torch.tensor(advantages) + torch.cat(values).detach()
    whitened = (torch.tensor(advantages) - statistics.mean(advantages)) / statistics.stdev(advantages)
    value_loss = 0.5 * ((torch.cat(values) - returns) ** 2).mean()
    return -(whitened * torch.cat(logprobs)).mean() + PPO["vf_coef"] * value_loss


def values_of(critic, context, ids):
    hidden = critic.base_model(torch.tensor([context + ids]))[0]
    return critic.score(hidden)[0, len(context) - 1 : -1, 0]
