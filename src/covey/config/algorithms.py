"""Each algorithm's own options and defaults."""

from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar

from covey.config.common import COUNT, LENGTH_HELP, NOT_NEGATIVE, POSITIVE, SHARE, Dictionary, TrainerConfig
from covey.config.fields import option

LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")


def _scale_rewards() -> Any:
    return option("group", "Whose spread divides the advantages.", ("group", "batch", "none", True, False), also=bool)


@dataclass(kw_only=True)
class GroupConfig(TrainerConfig):
    """GRPO and RLOO"""

    generation_batch_size: int | None = option(
        None, "Completions in a rollout; one step's by default.", COUNT, free=True
    )
    steps_per_generation: int | None = option(None, "The same, in accumulation steps.", COUNT, free=True)

    def _conflicts(self) -> list[str]:
        problems = super()._conflicts()
        if self.num_generations < 2:
            problems.append("num_generations must be 2 or more, as a completion is judged against its siblings")
        if self.generation_batch_size and self.steps_per_generation:
            problems.append("set generation_batch_size or steps_per_generation, not both")
        return problems


@dataclass(kw_only=True)
class GRPOConfig(GroupConfig):
    """The options of GRPOTrainer."""

    loss_type: str = option("dapo", "The token term, and how it is averaged.", LOSS_TYPES)
    scale_rewards: str = _scale_rewards()
    multi_objective_aggregation: str = option(
        "sum_then_normalize", "How several rewards combine.", ("sum_then_normalize", "normalize_then_sum")
    )
    importance_sampling_level: str = option("token", "One ratio per token, or per row.", ("token", "sequence"))
    delta: float | None = option(None, "A cap on the ratio when the advantage is negative.", POSITIVE)
    use_bias_correction_kl: bool = option(True, "Weight the KL by the ratio, which makes its gradient unbiased.")
    top_entropy_quantile: float = option(1.0, "Train on this top share of tokens by entropy.", SHARE)
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.", "(-inf, inf)")
    sapo_temperature_pos: float = option(1.0, "sapo's gate, for a positive advantage.", POSITIVE)
    sapo_temperature_neg: float = option(1.05, "sapo's gate, for a negative one.", POSITIVE)
    vespo_k_pos: float = option(2.0, "vespo's power, for a positive advantage.", NOT_NEGATIVE)
    vespo_lambda_pos: float = option(3.0, "vespo's decay, for a positive advantage.", NOT_NEGATIVE)
    vespo_k_neg: float = option(3.0, "vespo's power, for a negative one.", NOT_NEGATIVE)
    vespo_lambda_neg: float = option(2.0, "vespo's decay, for a negative one.", NOT_NEGATIVE)


@dataclass(kw_only=True)
class RLOOConfig(GroupConfig):
    """The options of RLOOTrainer."""

    num_generations: int = option(2, "Completions per prompt.", COUNT)
    beta: float = option(0.05, "The weight of the KL in the reward.", NOT_NEGATIVE)
    num_mini_batches: int = option(1, "Optimizer steps that a rollout is split into.", COUNT)
    normalize_advantages: bool = option(False, "Standardise the advantages over the rollout.")
    reward_clip_range: list[float] | None = option(None, "The lowest and the highest reward.")

    def _conflicts(self) -> list[str]:
        bounds = self.reward_clip_range
        wrong = bounds is not None and (len(bounds) != 2 or bounds[0] > bounds[1])
        return super()._conflicts() + (["reward_clip_range must be (lowest, highest)"] if wrong else [])


@dataclass(kw_only=True)
class PPOConfig(TrainerConfig):
    """The options of PPOTrainer. A step is one rollout, with all its epochs and mini-batches."""

    num_generations: int = option(1, "Completions per prompt.", COUNT)
    max_completion_length: int = option(53, LENGTH_HELP, COUNT, also=NoneType)
    temperature: float = option(0.7, "For sampling and every log-prob.", POSITIVE)
    learning_rate: float = option(3e-6, "The peak learning rate.", NOT_NEGATIVE)
    beta: float = option(0.05, "The weight of the per-token KL penalty.", NOT_NEGATIVE)
    num_iterations: int = option(4, "Epochs over each rollout.", COUNT)
    num_mini_batches: int = option(1, "Optimizer steps in each epoch.", COUNT)
    kl_estimator: str = option("k1", "How the KL penalty is estimated.", ("k1", "k3"))
    cliprange_value: float = option(0.2, "How far a value may move from the rollout's.", "[0, inf]")
    vf_coef: float = option(0.1, "The weight of the value loss.", NOT_NEGATIVE)
    gamma: float = option(1.0, "The discount per token.", SHARE)
    lam: float = option(0.95, "GAE's lambda.", SHARE)
    whiten_rewards: bool = option(False, "Scale the per-token rewards to unit variance.")
    adap_kl_ctrl: bool = option(False, "Steer the KL weight toward target.")
    target: float = option(6.0, "The KL to aim for, in nats per completion.", POSITIVE)
    horizon: float = option(10000.0, "Completions over which the steering acts.", POSITIVE)
    value_model_path: str | None = option(None, "A separate critic, used when the trainer is given none.", free=True)

    def _conflicts(self) -> list[str]:
        stuck = self.adap_kl_ctrl and not self.beta
        return super()._conflicts() + (["adap_kl_ctrl scales kl_coef, so that cannot be 0"] if stuck else [])


# These act on the rewards' term of the loss.
_OF_THE_REWARDS = (
    *("scale_rewards", "epsilon", "epsilon_high", "non_eos_penalty", "penalty_reward_value", "missing_eos_penalty"),
    *("dynamic_sampling", "dynamic_sampling_max_factor", "vllm_importance_sampling_mode"),
    *("vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"),
)
_OF_THE_REFERENCE = ("sync_ref_model", "ref_model_sync_steps", "ref_model_mixup_alpha")


@dataclass(kw_only=True)
class DistillationConfig(TrainerConfig):
    """The options of DistillationTrainer."""

    teacher_model_name_or_path: Dictionary = option(
        None, "The teacher, or a dictionary of them by `teacher_id`. Used when the trainer is given none.", free=True
    )
    teacher_model_revision: str | None = option(None, "The teachers' branch, tag or commit.", free=True)
    teacher_model_init_kwargs: Dictionary = option(
        None, "For the teacher's from_pretrained, or for each one's by its id. dtype is float32 unless set.", free=True
    )
    beta: float = option(1.0, "The divergence: 1 is the reverse KL, 0 the forward KL, and between them a JSD.", SHARE)
    num_generations: int = option(1, "Completions per prompt.", COUNT)
    reward_coef: float = option(
        0.0, "The weight of GRPO's term in the loss. At 0 rewards are only logged.", NOT_NEGATIVE
    )
    scale_rewards: str = _scale_rewards()

    _has_teacher: ClassVar[bool] = True
    _misleading: ClassVar[dict[str, str]] = dict.fromkeys(
        ("kl_coef", "init_kl_coef"), "there is no reference, and beta picks the divergence"
    )

    @property
    def _kl_weight(self) -> float:
        return 0.0

    @property
    def _learns_from_rewards(self) -> bool:
        return self.reward_coef != 0

    def _conflicts(self) -> list[str]:
        def changed(names: tuple[str, ...]) -> list[str]:
            return [name for name in names if getattr(self, name) != getattr(DistillationConfig, name)]

        idle = changed(_OF_THE_REWARDS)
        if self.vllm_importance_sampling_correction:  # False asks for what happens anyway
            idle.append("vllm_importance_sampling_correction")
        for_a_reference = ", ".join(changed(_OF_THE_REFERENCE))
        rules: dict[str, Any] = {
            f"{for_a_reference} needs a reference, and distillation has none": for_a_reference,
            "reward_coef needs num_generations of 2 or more, as a completion is judged against its siblings": (
                self.reward_coef and self.num_generations < 2
            ),
            f"{', '.join(idle)} would do nothing, as reward_coef is 0": idle and not self.reward_coef,
        }
        return [rule for rule, broken in rules.items() if broken] or super()._conflicts()
