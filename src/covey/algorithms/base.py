"""What the loop asks of an algorithm."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from torch import Tensor

from covey.algorithms.custom import users_advantages, users_term
from covey.algorithms.cut_offs import cut_off_metrics
from covey.functional._objective import Objective
from covey.learn.batch import Batch, Experience, Measurements
from covey.rollout.rewards import Rewards

Metrics = dict[str, float]


class CommonOptions(Protocol):
    """An algorithm sees its config only through a protocol like this, which lists what it reads."""

    beta: float
    epsilon: float
    epsilon_high: float | None

    @property
    def _kl_weight(self) -> float: ...

    @property
    def _learns_from_rewards(self) -> bool: ...


Options = TypeVar("Options", bound=CommonOptions)


def scale_of(scale_rewards: Any) -> str:
    """The option is also given as a flag."""
    return {True: "group", False: "none"}.get(scale_rewards, scale_rewards)


@dataclass(frozen=True)
class Estimate:
    """What an algorithm makes of a rollout's rewards."""

    advantages: Tensor  # [P, G, T], or [P, G, 1] for one per completion
    returns: Tensor | None = None  # [N, T]: the critic's targets
    mask: Tensor | None = None  # [N, T], if fewer tokens enter the loss than the batch has
    metrics: Metrics = field(default_factory=dict)
    scores: Tensor | None = None  # [P, G]: what it ranks episodes by, if not by the rewards' totals


class Algorithm(abc.ABC, Generic[Options]):
    """From rewards and measurements to per-token targets, and the objective that the learner takes them to.

    Its only state is `kl_coefficient`, which a checkpoint saves.
    estimator, term: the user's `advantage_estimator` and `objective`, which replace the algorithm's own.
    """

    name: ClassVar[str]
    has_critic: ClassVar[bool] = False
    has_teacher: ClassVar[bool] = False
    step_is_rollout: ClassVar[bool] = False  # or one optimizer step
    reads_old_logprobs: ClassVar[bool] = False
    reward_models_read_ids: ClassVar[bool] = False  # where they share the policy's tokenizer

    def __init__(
        self, options: Options, estimator: Callable[..., Tensor] | None, term: Callable[..., Tensor] | None
    ) -> None:
        self.options = options
        self.estimator = estimator
        self.kl_coefficient = options._kl_weight
        self.objective = Objective(
            epsilon=options.epsilon,
            epsilon_high=options.epsilon_high,
            custom_term=term and users_term(term),
            **self.objective_options(),
        )

    @abc.abstractmethod
    def objective_options(self) -> dict[str, Any]:
        """Fields of `Objective`."""

    @abc.abstractmethod
    def own_estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> Estimate:
        """The advantages, as the algorithm defines them."""

    @property
    def learns_from_rewards(self) -> bool:
        return self.options._learns_from_rewards

    @property
    def compares_only_siblings(self) -> bool:
        """Whether a group's advantages are known before the other groups' rewards are."""
        return False

    def step_metrics(self, found: Metrics) -> Metrics:
        """Which of the learner's figures are logged, and under what names."""
        unlogged = ("policy_loss", "value_loss", "value_clipped", "ratio/approx_kl", "ratio/square")
        return {name: value for name, value in found.items() if name not in unlogged}

    def estimate(self, batch: Batch, measured: Measurements, rewards: Rewards) -> tuple[Experience, Metrics]:
        batch = batch.without(rewards.failed.flatten())  # it was measured before the judges had answered
        measured = measured.within(batch.mask)
        estimate = self.own_estimate(batch, measured, rewards)
        metrics = estimate.metrics | {"entropy": batch.mean(measured.entropy)}
        if estimate.mask is not None:
            batch = replace(batch, mask=estimate.mask)
        advantages = estimate.advantages
        scores = estimate.scores
        if self.estimator is not None:
            advantages = users_advantages(self.estimator, batch, measured, rewards)
            scores = None
        if rewards.is_multi_turn and self.learns_from_rewards:
            metrics |= cut_off_metrics(batch, rewards, scores, across_groups=self.has_critic or batch.group_size == 1)
        per_token = advantages.flatten(0, 1).float().expand(batch.mask.shape).where(batch.mask, 0)
        return Experience(batch, measured, per_token, estimate.returns), metrics
