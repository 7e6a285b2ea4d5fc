"""RLOO (Ahmadian et al. 2024): a completion is one action, its siblings are the baseline, the KL is in the reward."""

from typing import Any

from torch import Tensor

from covey.algorithms.base import KLInReward, Metrics
from covey.functional._advantages import leave_one_out, standardise_over_batch
from covey.learning.experience import Experience
from covey.scoring.rewards import Rewards


class RLOO(KLInReward):
    name = "rloo"

    def objective_options(self) -> dict[str, Any]:
        # Every token carries its row's ratio, so the mean over a row is that row's loss.
        return {"loss_type": "grpo", "importance_sampling_level": "sequence_sum"}

    def advantages(self, batch: Experience, rewards: Rewards) -> tuple[Tensor, Metrics]:
        penalty, metrics = self.kl_penalty(batch, rewards)
        scores = rewards.to_go.clamp(*self.args.reward_clip_range) if self.args.reward_clip_range else rewards.to_go
        advantages = leave_one_out(scores - batch.by_group(penalty.sum(1, keepdim=True)))
        if self.args.normalize_advantages:
            advantages = standardise_over_batch(advantages.masked_fill(scores.isnan(), float("nan")))
        return advantages, metrics
