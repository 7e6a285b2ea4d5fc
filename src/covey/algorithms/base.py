"""What the loop asks of an algorithm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.calling import call_with
from covey.errors import UsageError
from covey.functional._kl import kl_estimate
from covey.functional._objective import Objective, Targets
from covey.learning.experience import Experience
from covey.scoring.rewards import Rewards

Metrics = dict[str, float]


class Algorithm:
    name: str
    objective: Objective
    has_critic = False
    step_is_rollout = False  # or one optimizer step
    kl_in_reward = False  # then `estimate` reads the old log-probs
    reward_models_read_ids = False  # where they share the policy's tokenizer

    def __init__(
        self, args: Any, estimator: Callable[..., Tensor] | None = None, term: Callable[..., Tensor] | None = None
    ) -> None:
        self.args, self.estimator, self.beta = args, estimator, args.beta
        shared = {"epsilon": args.epsilon, "epsilon_high": args.epsilon_high, "custom_term": term and _users_term(term)}
        self.objective = Objective(**shared, **self.objective_options())

    def objective_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def advantages(self, batch: Experience, rewards: Rewards) -> tuple[Tensor, Metrics]:
        """[P, G, T], or [P, G, 1] for one per completion."""
        raise NotImplementedError

    def update_metrics(self, found: Metrics) -> Metrics:
        """The learner's figures under this algorithm's names."""
        return {name: value for name, value in found.items() if name not in _PPO_NAMES or name in _EVERYWHERE}

    def estimate(self, batch: Experience, rewards: Rewards) -> Metrics:
        advantages, metrics = self.advantages(batch, rewards)
        if self.estimator is not None:
            advantages = _users_advantages(self.estimator, batch, rewards)
        batch.advantages = advantages.flatten(0, 1).float().expand(batch.mask.shape).where(batch.mask, 0)
        return metrics


_EVERYWHERE = ("clip_ratio/region_mean", "ratio/mean")
_PPO_NAMES = {
    "policy_loss": "loss/policy_avg",
    "value_loss": "loss/value_avg",
    "value_clipped": "val/clipfrac_avg",
    "clip_ratio/region_mean": "policy/clipfrac_avg",
    "ratio/approx_kl": "policy/approxkl_avg",
    "ratio/mean": "val/ratio",
    "ratio/square": None,
}


class KLInReward(Algorithm):
    """What RLOO and PPO share: the penalty, and the names of their metrics."""

    kl_in_reward = True

    def kl_penalty(self, batch: Experience, rewards: Rewards, estimator: str = "k1") -> tuple[Tensor, Metrics]:
        """beta x KL per token, [N, T]."""
        assert batch.old is not None and batch.entropy is not None
        kl = torch.zeros_like(batch.old) if batch.ref is None else kl_estimate(batch.old, batch.ref, estimator)
        per_row, score = float(kl.sum(1).mean()), float(rewards.totals.nanmean())
        metrics = {
            "objective/entropy": -float(batch.old.sum(1).mean()),
            "objective/non_score_reward": -self.beta * per_row,
            "objective/rlhf_reward": score - self.beta * per_row,
            "objective/scores": score,
            "policy/entropy_avg": batch.mean(batch.entropy),
            "val/num_eos_tokens": float(rewards.finished.sum()),
        }
        if batch.ref is not None:
            metrics |= {"objective/kl": per_row, "kl": batch.mean(kl)}
        return self.beta * kl, metrics

    def update_metrics(self, found: Metrics) -> Metrics:
        metrics = super().update_metrics(found) | {
            new: found[old] for old, new in _PPO_NAMES.items() if new and old in found
        }
        if "ratio/mean" in found:
            metrics["val/ratio_var"] = max(0.0, found["ratio/square"] - found["ratio/mean"] ** 2)
        return metrics


def _users_advantages(estimator: Callable[..., Tensor], batch: Experience, rewards: Rewards) -> Tensor:
    per_token = {"token_rewards": rewards.per_token(batch.mask).float(), "mask": batch.mask, "values": batch.values}
    per_token |= {"old_logprobs": batch.old, "ref_logprobs": batch.ref}
    offered = {name: None if x is None else batch.by_group(x) for name, x in per_token.items()}
    advantages = torch.as_tensor(call_with(estimator, rewards.totals.float(), **offered)).detach().cpu()
    shapes = rewards.totals.shape, batch.by_group(batch.mask).shape
    if advantages.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise UsageError(f"advantage_estimator returned the shape {list(advantages.shape)}, but must return {wanted}.")
    return advantages.reshape(*shapes[0], -1).masked_fill(rewards.totals.isnan()[..., None], 0)


def _users_term(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def term(logprobs: Tensor, targets: Targets, **offered: Tensor) -> Tensor:
        old = logprobs.detach() if targets.old is None else targets.old
        known = {
            "old_logprobs": old,
            "ref_logprobs": targets.ref,
            "advantages": targets.advantages,
            "rows": targets.row,
        }
        loss = call_with(function, logprobs=logprobs, **offered, **known)
        if not isinstance(loss, Tensor) or loss.shape != logprobs.shape or not loss.requires_grad:
            raise UsageError("objective must return one loss per token, computed from logprobs, ratio or entropy.")
        return loss

    return term
