"""What RLOO and PPO share: the KL as a penalty in the reward, and the names of their metrics."""

import torch
from torch import Tensor

from covey.algorithms.base import Algorithm, Metrics, Options
from covey.functional._kl import kl_estimate
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards

_LOGGED_AS = {
    "policy_loss": "loss/policy_avg",
    "value_loss": "loss/value_avg",
    "value_clipped": "val/clipfrac_avg",
    "clip_ratio/region_mean": "policy/clipfrac_avg",
    "ratio/approx_kl": "policy/approxkl_avg",
    "ratio/mean": "val/ratio",
}


class KLInReward(Algorithm[Options]):
    """An algorithm whose KL penalty is part of the reward, not a term of the loss (Ziegler et al. 2019)."""

    reads_old_logprobs = True

    def kl_penalty(
        self, batch: Batch, measured: Measurements, rewards: Rewards, estimator: str = "k1"
    ) -> tuple[Tensor, Metrics]:
        """The coefficient times the KL, per token: [N, T]."""
        old = measured.old
        ref = measured.ref
        assert old is not None
        kl = torch.zeros_like(old) if ref is None else kl_estimate(old, ref, estimator)
        kl_per_row = float(kl.sum(1)[batch.survivors].mean())
        score = float(rewards.totals.nanmean())
        metrics = {
            "objective/entropy": -float(old.sum(1)[batch.survivors].mean()),
            "objective/non_score_reward": -self.kl_coefficient * kl_per_row,
            "objective/rlhf_reward": score - self.kl_coefficient * kl_per_row,
            "objective/scores": score,
            "policy/entropy_avg": batch.mean(measured.entropy),
            "val/num_eos_tokens": float(rewards.finished.sum()),
        }
        if ref is not None:
            metrics |= {"objective/kl": kl_per_row, "kl": batch.mean(kl)}
        return self.kl_coefficient * kl, metrics

    def step_metrics(self, found: Metrics) -> Metrics:
        metrics = super().step_metrics(found)
        metrics |= {logged: found[name] for name, logged in _LOGGED_AS.items() if name in found}
        if "ratio/mean" in found:
            metrics["val/ratio_var"] = max(0.0, found["ratio/square"] - found["ratio/mean"] ** 2)
        return metrics
