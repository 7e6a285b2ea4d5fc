"""GRPO (Shao et al. 2024): the baseline is the group's mean reward, and the KL is a term of the loss."""

import dataclasses
from typing import Any

from torch import Tensor

from covey.algorithms.base import Algorithm, Metrics
from covey.functional._advantages import group_advantages, standardise_over_batch
from covey.functional._objective import Objective
from covey.learning.experience import Experience
from covey.scoring.rewards import Rewards


class GRPO(Algorithm):
    name = "grpo"

    def objective_options(self) -> dict[str, Any]:
        """The config and the objective use the same names."""
        names = {field.name for field in dataclasses.fields(Objective)} - {"epsilon", "epsilon_high"}
        return {name: getattr(self.args, name) for name in names - {"vf_coef", "cliprange_value", "custom_term"}}

    def advantages(self, batch: Experience, rewards: Rewards) -> tuple[Tensor, Metrics]:
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            return standardise_over_batch(rewards.combined(group_advantages)), {}
        scale = {True: "group", False: "none"}.get(self.args.scale_rewards, self.args.scale_rewards)
        return group_advantages(rewards.to_go, scale), {}
