"""From rewards to advantages. A NaN reward is a missing one: it enters no statistic and gets an advantage of 0."""

import torch
from torch import Tensor


def centre(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of its group (axis 1). NaN stays NaN."""
    largest = rewards.nan_to_num(nan=-torch.inf).amax(dim=1, keepdim=True)
    rewards = rewards - largest  # so that a tie gives exactly 0
    return rewards - rewards.nanmean(dim=1, keepdim=True)


def spread(rewards: Tensor) -> Tensor:
    """The sample standard deviation of each group (axis 1, kept); 0 for a group of one."""
    count = (~rewards.isnan()).sum(dim=1, keepdim=True)
    return (centre(rewards).square().nansum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def as_one_group(rewards: Tensor) -> Tensor:
    """[P, G, ...] to [1, P * G, ...]."""
    return rewards.flatten(0, 1)[None]


def group_advantages(rewards: Tensor, scale: str = "group") -> Tensor:
    """(reward - group mean) / (standard deviation + 1e-4) (Shao et al. 2024).

    rewards: [P, G], or [P, G, T] to treat each position apart. Returns the same shape.
    scale: whose standard deviation, "group" or "batch"; "none" does not divide.
    """
    if scale not in ("group", "batch", "none"):
        raise ValueError(f"scale is {scale!r}; use 'group', 'batch' or 'none'.")
    advantages = centre(rewards)
    if scale != "none":
        advantages = advantages / (spread(rewards if scale == "group" else as_one_group(rewards)) + 1e-4)
    return advantages.nan_to_num(nan=0.0)


def standardise_over_batch(rewards: Tensor) -> Tensor:
    """`group_advantages` with the whole batch as the group."""
    return group_advantages(as_one_group(rewards)).view_as(rewards)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of its siblings (Ahmadian et al. 2024).

    rewards: [P, G] or [P, G, T], with G >= 2. Returns the same shape.
    """
    if rewards.shape[1] < 2:
        raise ValueError("leave_one_out needs at least two completions per prompt.")
    count = (~rewards.isnan()).sum(dim=1, keepdim=True)
    return (centre(rewards) * count / (count - 1).clamp(min=1)).nan_to_num(nan=0.0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float = 1.0, lam: float = 0.95) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016). Returns (advantages, returns).

    All are [N, T]. Tokens outside the mask are no time step: what stands there is ignored, and they get 0.
    """
    mask = mask.bool()
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        next_advantage = torch.where(mask[:, t], delta + gamma * lam * next_advantage, next_advantage)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = next_advantage
    return advantages.where(mask, 0), (advantages + values).where(mask, 0)


def whiten(x: Tensor, mask: Tensor | None = None, *, keep_mean: bool = False) -> Tensor:
    """(x - mean) / sqrt(variance + 1e-8) over the masked-in entries; the others become 0."""
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.bool()
    if not mask.any():
        return torch.zeros_like(x)
    kept = x[mask][None]
    white = centre(kept) * (spread(kept).square() + 1e-8).rsqrt()
    return torch.zeros_like(x).masked_scatter(mask, white + kept.mean() if keep_mean else white)
