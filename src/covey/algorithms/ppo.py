"""PPO (Schulman et al. 2017; Ziegler et al. 2019): each token is an action, a critic is the baseline."""

from typing import Any

from torch import Tensor

from covey.algorithms.base import KLInReward, Metrics
from covey.functional._advantages import gae, whiten
from covey.learning.experience import Experience
from covey.scoring.rewards import Rewards


class PPO(KLInReward):
    name = "ppo"
    has_critic = step_is_rollout = reward_models_read_ids = True

    def objective_options(self) -> dict[str, Any]:
        return {"loss_type": "bnpo", "vf_coef": self.args.vf_coef, "cliprange_value": self.args.cliprange_value}

    def advantages(self, batch: Experience, rewards: Rewards) -> tuple[Tensor, Metrics]:
        args = self.args
        assert batch.values is not None
        penalty, metrics = self.kl_penalty(batch, rewards, args.kl_estimator)
        batch.mask = batch.mask & ~rewards.totals.isnan().view(-1, 1)  # with no score there is no return to learn
        per_token = rewards.per_token(batch.mask).float() - penalty
        if args.whiten_rewards:
            per_token = whiten(per_token, batch.mask, keep_mean=True)
        advantages, batch.returns = gae(per_token, batch.values, batch.mask, args.gamma, args.lam)

        metrics["objective/kl_coef"] = self.beta
        if args.adap_kl_ctrl:
            error = min(max(metrics["objective/kl"] / args.target - 1, -0.2), 0.2)
            self.beta *= 1 + error * len(batch.mask) / args.horizon
        return batch.by_group(whiten(advantages, batch.mask)), metrics
