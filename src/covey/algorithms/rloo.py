"""RLOO (Ahmadian et al. 2024): a completion is one action, its siblings are the baseline, the KL is in the reward."""

import math
from typing import Any, Protocol

from covey.algorithms.base import CommonOptions, Estimate
from covey.algorithms.kl_in_reward import KLInReward
from covey.functional._advantages import leave_one_out, standardise_over_batch
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards


class RLOOOptions(CommonOptions, Protocol):
    reward_clip_range: list[float] | None
    normalize_advantages: bool


class RLOO(KLInReward[RLOOOptions]):
    """Advantage: the penalised reward less its siblings' mean. Objective: the clipped ratio per completion."""

    name = "rloo"

    def objective_options(self) -> dict[str, Any]:
        # Every token carries its row's ratio, so the mean over a row is that row's loss.
        return {"loss_type": "grpo", "importance_sampling_level": "sequence_sum"}

    @property
    def compares_only_siblings(self) -> bool:
        return not self.options.normalize_advantages

    def own_estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> Estimate:
        penalty, metrics = self.kl_penalty(batch, measured, rewards)
        scores = rewards.to_go
        if self.options.reward_clip_range:
            scores = scores.clamp(*self.options.reward_clip_range)
        advantages = leave_one_out(scores - batch.by_group(penalty.sum(1, keepdim=True)))
        if self.options.normalize_advantages:
            advantages = standardise_over_batch(advantages.masked_fill(scores.isnan(), math.nan))
        return Estimate(advantages, metrics=metrics, scores=scores[..., 0])
