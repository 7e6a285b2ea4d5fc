"""GRPO (Shao et al. 2024): the baseline is the group's mean reward, and the KL is a term of the loss."""

import dataclasses
from typing import Any, Protocol

from covey.algorithms.base import Algorithm, CommonOptions, Estimate, scale_of
from covey.functional._advantages import group_advantages, standardise_over_batch
from covey.functional._objective import Objective
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards


class GRPOOptions(CommonOptions, Protocol):
    """And the fields of `Objective`, under the same names."""

    scale_rewards: Any
    multi_objective_aggregation: str


class GRPO(Algorithm[GRPOOptions]):
    """Advantage: the reward less its group's mean, over a spread. Objective: any of the config's loss types."""

    name = "grpo"

    def objective_options(self) -> dict[str, Any]:
        of_other_algorithms = ("vf_coef", "cliprange_value", "divergence_beta", "policy_coef")
        others = ("epsilon", "epsilon_high", "custom_term", *of_other_algorithms)
        names = [field.name for field in dataclasses.fields(Objective) if field.name not in others]
        return {name: getattr(self.options, name) for name in names}

    @property
    def compares_only_siblings(self) -> bool:
        options = self.options
        return options.scale_rewards != "batch" and options.multi_objective_aggregation == "sum_then_normalize"

    def own_estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> Estimate:
        if self.options.multi_objective_aggregation == "normalize_then_sum":
            scores = rewards.combined(group_advantages)
            return Estimate(standardise_over_batch(scores), scores=scores[..., 0])
        scale = scale_of(self.options.scale_rewards)
        return Estimate(group_advantages(rewards.to_go, scale))
