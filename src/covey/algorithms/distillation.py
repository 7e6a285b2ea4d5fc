"""On-policy distillation (Agarwal et al. 2024): on its own samples, a student learns a teacher's predictions."""

from typing import Any, Protocol

from covey.algorithms.base import Algorithm, CommonOptions, Estimate, Metrics, scale_of
from covey.functional._advantages import group_advantages
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards


class DistillationOptions(CommonOptions, Protocol):
    reward_coef: float
    scale_rewards: Any


class Distillation(Algorithm[DistillationOptions]):
    """Objective: the mean over tokens of the divergence that `beta` picks, plus `reward_coef` times GRPO's term."""

    name = "distillation"
    has_teacher = True

    def objective_options(self) -> dict[str, Any]:
        return {"loss_type": "bnpo", "divergence_beta": self.options.beta, "policy_coef": self.options.reward_coef}

    @property
    def compares_only_siblings(self) -> bool:
        return self.options.scale_rewards != "batch"

    def own_estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> Estimate:
        advantages = group_advantages(rewards.to_go, scale_of(self.options.scale_rewards))
        return Estimate(advantages if self.learns_from_rewards else 0 * advantages)

    def step_metrics(self, found: Metrics) -> Metrics:
        unlogged = () if self.learns_from_rewards else ("ratio/", "clip_ratio/")
        return {name: value for name, value in super().step_metrics(found).items() if not name.startswith(unlogged)}
