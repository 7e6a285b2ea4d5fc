"""The per-token loss of every algorithm, and the weights that turn it into one number."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from covey.functional._kl import MAX_EXPONENT, kl_estimate

# loss_type: (the token term, how the terms are averaged)
LOSS_TYPES = {
    "dapo": ("clip", "rollout_tokens"),
    "bnpo": ("clip", "step_tokens"),
    "grpo": ("clip", "row_means"),
    "dr_grpo": ("clip", "max_length"),
    "luspo": ("clip", "row_sums"),
    "cispo": ("cispo", "rollout_tokens"),
    "vespo": ("vespo", "rollout_tokens"),
    "sapo": ("sapo", "row_means"),
}


@dataclass(frozen=True)
class Targets:
    """What the loss knows of each token before the forward pass. All are [N, T], or [tokens] once selected."""

    row: Tensor
    advantages: Tensor
    weight: Tensor  # the token's share of the optimizer step's loss
    old: Tensor | None = None  # None on policy
    ref: Tensor | None = None
    keep: Tensor | None = None  # the entropy mask
    entropy_weight: Tensor | None = None
    correction: Tensor | None = None  # the importance weight for an outside sampler
    values: Tensor | None = None
    returns: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        columns: dict[str, Any] = {column.name: getattr(self, column.name) for column in fields(self)}
        return Targets(**{name: change(x) for name, x in columns.items() if x is not None})


def _row_sum(x: Tensor, row: Tensor) -> Tensor:
    """For each token, the sum of x over its row."""
    distinct, index = row.unique(return_inverse=True)
    return x.new_zeros(len(distinct)).index_add(0, index, x)[index]


@dataclass(frozen=True)
class Objective:
    """The loss of one run. An algorithm chooses it, and the learner and `chunked_grpo_loss` evaluate it."""

    loss_type: str = "dapo"
    importance_sampling_level: str = "token"  # or "sequence", the mean log-ratio; or RLOO's "sequence_sum"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    max_completion_length: int = 1
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    vf_coef: float = 0.0
    cliprange_value: float = 0.2
    custom_term: Callable[..., Tensor] | None = None
    divergence_beta: float | None = None  # which divergence from a teacher is added to each token's loss, if any is
    policy_coef: float = 1.0  # the weight of `policy_loss` beside that

    def __post_init__(self) -> None:
        if self.loss_type not in LOSS_TYPES:
            raise ValueError(f"loss_type is {self.loss_type!r}; use one of {', '.join(LOSS_TYPES)}.")
        if self.importance_sampling_level not in ("token", "sequence", "sequence_sum"):
            raise ValueError(f"importance_sampling_level is {self.importance_sampling_level!r}; use token or sequence.")

    @property
    def term(self) -> str:
        return "custom" if self.custom_term else LOSS_TYPES[self.loss_type][0]

    @property
    def high(self) -> float:
        if self.epsilon_high is not None:
            return self.epsilon_high
        return 5.0 if self.term == "cispo" else self.epsilon

    @property
    def is_per_token(self) -> bool:
        """Whether a token's loss depends on no other token's log-prob."""
        return self.importance_sampling_level == "token" and self.term not in ("vespo", "custom")

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef or self.custom_term)

    @property
    def needs_only_advantage(self) -> bool:
        """Whether a row with no advantage has no gradient."""
        return not (self.beta or self.needs_entropy or self.vf_coef) and self.divergence_beta is None

    @property
    def adds_up(self) -> bool:
        """Whether the loss of some rows is the mean of their parts' losses, each weighted by its `size`."""
        return self.top_entropy_quantile == 1 and not self.needs_entropy

    def size(self, mask: Tensor) -> int:
        """What the loss is a mean over: the tokens, or the rows."""
        return int(mask.sum()) if LOSS_TYPES[self.loss_type][1].endswith("tokens") else len(mask)

    def targets(
        self, mask: Tensor, advantages: Tensor, entropy: Tensor | None, rollout_tokens: float | None = None, **rest: Any
    ) -> Targets:
        """The targets of one optimizer step. Every denominator is fixed here, so any split of it sums to the same.

        rollout_tokens: the rollout's tokens per optimizer step, if that is not this step's own count.
        """
        rows = len(mask)
        lengths = mask.sum(dim=1, keepdim=True)
        step_tokens = max(int(lengths.sum()), 1)
        denominator = {
            "rollout_tokens": rollout_tokens or step_tokens,
            "step_tokens": step_tokens,
            "row_means": rows * lengths.clamp(min=1),
            "max_length": rows * self.max_completion_length,
            "row_sums": rows,
        }[LOSS_TYPES[self.loss_type][1]]
        row = torch.arange(rows, device=mask.device)[:, None].expand_as(mask)
        keep = entropy_weight = None
        if self.top_entropy_quantile < 1 and mask.any():
            assert entropy is not None
            ranked = entropy[mask].sort().values
            lowest_kept = math.ceil((1 - self.top_entropy_quantile) * (len(ranked) - 1) - 1e-9)
            keep = mask & (entropy >= ranked[lowest_kept])
        if self.entropy_coef:
            kept = mask if keep is None else keep
            entropy_weight = kept.to(advantages.dtype) / kept.sum().clamp(min=1)
        weight = mask.to(advantages.dtype) / denominator
        return Targets(row, advantages, weight, keep=keep, entropy_weight=entropy_weight, **rest)

    def policy_loss(self, logprobs: Tensor, entropy: Tensor, targets: Targets) -> Tensor:
        """These tokens' share of the step's loss. Unless `is_per_token`, they must be whole rows."""
        log_ratio = self._log_ratio(logprobs, targets)
        loss = self._token_term(logprobs, entropy, log_ratio, targets)
        if targets.keep is not None:
            loss = loss * targets.keep
        if targets.correction is not None:
            loss = loss * targets.correction
        if self.beta:
            loss = loss + self.beta * self._kl(logprobs, log_ratio, targets)
        total = (loss * targets.weight).sum()
        if targets.entropy_weight is not None:
            total = total - self.entropy_coef * (entropy * targets.entropy_weight).sum()
        return self.policy_coef * total

    def value_loss(self, values: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """PPO's clipped value loss, before `vf_coef`, and how many tokens it clipped."""
        assert targets.values is not None and targets.returns is not None
        held = values.clamp(targets.values - self.cliprange_value, targets.values + self.cliprange_value)
        free_error = (values - targets.returns).square()
        held_error = (held - targets.returns).square()
        return 0.5 * (free_error.maximum(held_error) * targets.weight).sum(), (held_error > free_error).sum()

    def sums(self, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Sums over whole rows of tokens, which become metrics once divided by a count."""
        log_ratio = self._log_ratio(logprobs, targets)
        ratio = self._ratio(log_ratio, targets)
        advantages = targets.advantages
        low = (ratio < 1 - self.epsilon) & (advantages < 0) & (self.term == "clip")
        high = (ratio > (self.high if self.term == "cispo" else 1 + self.high)) & (advantages > 0)
        high &= self.term in ("clip", "cispo")
        per_token = {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low | high,
            "ratio/mean": ratio,
            "ratio/square": ratio.square(),
            "ratio/abs_log_mean": log_ratio.abs(),
            "ratio/approx_kl": 0.5 * log_ratio.square(),
        }
        if self.beta:
            per_token["kl"] = self._kl(logprobs, log_ratio, targets)
        return {name: x.sum() for name, x in per_token.items()}

    @staticmethod
    def _log_ratio(logprobs: Tensor, targets: Targets) -> Tensor:
        return logprobs - (logprobs.detach() if targets.old is None else targets.old)

    def _ratio(self, log_ratio: Tensor, targets: Targets) -> Tensor:
        if self.importance_sampling_level != "token":
            log_ratio = _row_sum(log_ratio, targets.row)
        if self.importance_sampling_level == "sequence":
            log_ratio = log_ratio / _row_sum(torch.ones_like(log_ratio), targets.row)
        return log_ratio.clamp(max=MAX_EXPONENT).exp()

    def _kl(self, logprobs: Tensor, log_ratio: Tensor, targets: Targets) -> Tensor:
        assert targets.ref is not None
        kl = kl_estimate(logprobs, targets.ref)
        return kl * log_ratio.clamp(max=MAX_EXPONENT).exp() if self.use_bias_correction_kl else kl

    def _token_term(self, logprobs: Tensor, entropy: Tensor, log_ratio: Tensor, targets: Targets) -> Tensor:
        ratio = self._ratio(log_ratio, targets)
        advantages = targets.advantages

        def by_sign(positive: float, negative: float) -> Tensor:
            return torch.full_like(ratio, negative).masked_fill(advantages > 0, positive)

        if self.custom_term:
            return self.custom_term(logprobs=logprobs, entropy=entropy, ratio=ratio, targets=targets)
        if self.term == "cispo":
            return -ratio.detach().clamp(max=self.high) * advantages * logprobs
        if self.term == "sapo":
            tau = by_sign(self.sapo_temperature_pos, self.sapo_temperature_neg)
            return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages
        if self.term == "vespo":
            log_y = _row_sum(log_ratio.detach().clamp(-MAX_EXPONENT, MAX_EXPONENT), targets.row)
            log_y = log_y.clamp(math.log(1e-8), MAX_EXPONENT)
            k = by_sign(self.vespo_k_pos, self.vespo_k_neg)
            lam = by_sign(self.vespo_lambda_pos, self.vespo_lambda_neg)
            return -(k * log_y + lam * (1 - log_y.exp())).exp() * advantages * logprobs
        free = ratio if self.delta is None else ratio.clamp(max=self.delta)
        return -torch.minimum(free * advantages, ratio.clamp(1 - self.epsilon, 1 + self.high) * advantages)
