"""RLOO and PPO as plain loops, beside the GRPO of tests/plain.py. They share no code with Covey."""

import copy

import torch

from tests import plain


def rloo(start, ref, rollouts, rewards, beta, epochs=1, rate=0.05):
    """The model after those epochs on groups of four, and each row's KL before them."""
    rows, model = plain.pairs(rollouts), copy.deepcopy(start)
    old = [plain.logprobs(start, p, c).sum().item() for p, c, _ in rows]
    kl = [o - plain.logprobs(ref, p, c).sum().item() for o, (p, c, _) in zip(old, rows, strict=True)]
    total = [r - beta * k for r, k in zip(rewards, kl, strict=True)]
    advantages = [r - (sum(total[i // 4 * 4 : i // 4 * 4 + 4]) - r) / 3 for i, r in enumerate(total)]
    for _ in range(epochs):
        ratios = [(plain.logprobs(model, p, c).sum() - o).exp() for o, (p, c, _) in zip(old, rows, strict=True)]
        losses = [-torch.min(q * a, q.clamp(0.8, 1.2) * a) for q, a in zip(ratios, advantages, strict=True)]
        plain.sgd_step(sum(losses) / len(rows), model, rate=rate)
    return model, kl


def ppo(
    start,
    critic,
    ref,
    rollouts,
    rewards,
    num_ppo_epochs,
    gamma,
    vf_coef,
    cliprange_value,
    whiten_rewards=False,
    kl_estimator="k1",
):
    """The policy and the critic after those epochs. The critic is a classifier, or a head on the policy."""
    rows, policy, critic = plain.pairs(rollouts), copy.deepcopy(start), copy.deepcopy(critic)
    trunk, head = (critic, critic.score) if hasattr(critic, "score") else (policy, critic)

    def values(prompt, completion):
        hidden = trunk.base_model(torch.tensor([prompt + completion], device=trunk.device))[0]
        return head(hidden)[0, len(prompt) - 1 : -1, 0].cpu()

    with torch.no_grad():
        old, old_values = [plain.logprobs(policy, p, c, 0.7) for p, c, _ in rows], [values(p, c) for p, c, _ in rows]
        gaps = [plain.logprobs(ref, p, c, 0.7) - o for o, (p, c, _) in zip(old, rows, strict=True)]
    steps = [-0.05 * (-g if kl_estimator == "k1" else g.exp() - 1 - g) for g in gaps]
    for row, score in zip(steps, rewards, strict=True):
        row[-1] += score
    if whiten_rewards:
        flat = torch.cat(steps)
        steps = [(row - flat.mean()) / flat.std() + flat.mean() for row in steps]
    advantages = []
    for r, v in zip(steps, old_values, strict=True):
        deltas = r + gamma * torch.cat([v[1:], torch.zeros(1)]) - v
        advantages += [sum((gamma * 0.95) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(r))]
    a, v0, o = torch.stack(advantages), torch.cat(old_values), torch.cat(old)
    returns, a = a + v0, (a - a.mean()) / a.std()
    for _ in range(num_ppo_epochs):
        q = (torch.cat([plain.logprobs(policy, p, c, 0.7) for p, c, _ in rows]) - o).exp()
        v = torch.cat([values(p, c) for p, c, _ in rows])
        clipped = v.clamp(v0 - cliprange_value, v0 + cliprange_value)
        value_loss = 0.5 * torch.max((v - returns) ** 2, (clipped - returns) ** 2).mean()
        plain.sgd_step(torch.max(-a * q, -a * q.clamp(0.8, 1.2)).mean() + vf_coef * value_loss, policy, critic)
    return policy, critic
