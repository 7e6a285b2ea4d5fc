"""PPO (Schulman et al. 2017; Ziegler et al. 2019): each token is an action, a critic is the baseline."""

from typing import Any, Protocol

from covey.algorithms.base import CommonOptions, Estimate
from covey.algorithms.kl_in_reward import KLInReward
from covey.functional._advantages import gae, whiten
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards


class PPOOptions(CommonOptions, Protocol):
    kl_estimator: str
    whiten_rewards: bool
    gamma: float
    lam: float
    vf_coef: float
    cliprange_value: float
    adap_kl_ctrl: bool
    target: float
    horizon: float


class PPO(KLInReward[PPOOptions]):
    """Advantage: GAE over tokens, whitened. Objective: the clipped ratio per token, and the clipped value loss."""

    name = "ppo"
    has_critic = True
    step_is_rollout = True
    reward_models_read_ids = True

    def objective_options(self) -> dict[str, Any]:
        return {"loss_type": "bnpo", "vf_coef": self.options.vf_coef, "cliprange_value": self.options.cliprange_value}

    def own_estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> Estimate:
        options = self.options
        assert measured.values is not None
        penalty, metrics = self.kl_penalty(batch, measured, rewards, options.kl_estimator)
        mask = batch.mask & ~rewards.totals.isnan().view(-1, 1)  # with no score there is no return to learn
        per_token = rewards.per_token(mask).float() - penalty
        if options.whiten_rewards:
            per_token = whiten(per_token, mask, keep_mean=True)
        advantages, returns = gae(per_token, measured.values, mask, options.gamma, options.lam)

        metrics["objective/kl_coef"] = self.kl_coefficient
        if options.adap_kl_ctrl and (episodes := len(batch.survivors)):
            error = min(max(metrics["objective/kl"] / options.target - 1, -0.2), 0.2)
            self.kl_coefficient *= 1 + error * episodes / options.horizon
        return Estimate(batch.by_group(whiten(advantages, mask)), returns, mask, metrics)
