"""The chunked loss: an objective run over a tiled head. The trainers and `chunked_grpo_loss` share `head_loss`."""

import torch
from torch import Tensor

from covey.functional._distillation import Distilled, Outputs, distil
from covey.functional._head import AnyHead, Head, TileLoss, masked_in
from covey.functional._objective import Objective, Targets
from covey.functional._tile import LogitTransform


def head_loss(
    head: AnyHead, hidden: Tensor, tokens: Tensor, targets: Targets, objective: Objective
) -> tuple[Tensor, Tensor]:
    """(loss, log-probs) for whole rows of tokens, laid flat. Only the loss has a gradient."""
    if isinstance(head, Head) and objective.is_per_token and torch.is_grad_enabled():
        return head.loss(hidden, tokens, _tile_loss(objective, targets), objective.needs_entropy)
    logprobs, entropies = head.logprobs(hidden, tokens, objective.needs_entropy)
    return objective.policy_loss(logprobs, entropies, targets), logprobs.detach()


def taught_loss(
    student: Outputs, teacher: Outputs, tokens: Tensor, targets: Targets, objective: Objective
) -> Distilled:
    """As `head_loss`, for an objective with a divergence."""
    assert objective.divergence_beta is not None
    shares_tiles = objective.policy_coef and objective.is_per_token and not objective.needs_entropy
    of_tile = _tile_loss(objective, targets) if shares_tiles else None
    found = distil(student, teacher, objective.divergence_beta, targets.weight, tokens, of_tile)
    if objective.policy_coef and not shares_tiles:
        return found._replace(loss=found.loss + head_loss(*student, tokens, targets, objective)[0])
    return found


def _tile_loss(objective: Objective, targets: Targets) -> TileLoss:
    return lambda tile, logprobs, entropy: objective.policy_loss(logprobs, entropy, targets.map(lambda x: x[tile]))


def chunked_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor,
    advantages: Tensor,
    *,
    ref_logprobs: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    bias: Tensor | None = None,
    beta: float = 0.0,
    loss_type: str = "dapo",
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_completion_length: int | None = None,
    num_items_in_batch: float | None = None,
    tile_tokens: int | None = None,
    **options: float | str | bool | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The GRPO loss straight from hidden states, without the full logits. Returns (loss, metrics).

    hidden: [N, T, H], the state that predicts each token. weight: [V, H]. advantages: [N] or [N, T].
    tokens, mask, ref_logprobs, old_logprobs: [N, T]. With no old_logprobs the batch is on policy.
    max_completion_length: dr_grpo's constant, T by default.
    num_items_in_batch: the tokens that dapo, cispo and vespo divide by, when this call is part of a larger step.
    options: as in GRPOConfig: importance_sampling_level, epsilon, epsilon_high, delta, use_bias_correction_kl,
        top_entropy_quantile, entropy_coef, sapo_temperature_{pos,neg} and vespo_{k,lambda}_{pos,neg}.
    """
    if unknown := sorted(set(options) - _OPTIONS):
        raise TypeError(f"chunked_grpo_loss got {', '.join(unknown)}; its options are {', '.join(sorted(_OPTIONS))}.")
    if beta and ref_logprobs is None:
        raise ValueError("beta is not 0, so ref_logprobs is needed.")
    mask = masked_in(hidden, weight, tokens, mask)
    if mask.dim() != 2 or advantages.shape not in (mask.shape, mask.shape[:1], (len(mask), 1)):
        raise ValueError(f"tokens must be [N, T] and advantages [N] or [N, T]; got {mask.shape}, {advantages.shape}.")
    length = max_completion_length or mask.shape[1]
    objective = Objective(loss_type, beta=beta, max_completion_length=length, **options)  # type: ignore[arg-type]
    head = Head(weight, bias, LogitTransform(temperature, logit_scale, softcap), tile_tokens)
    hidden = hidden[mask]
    tokens = tokens[mask].long()

    exact = torch.promote_types(hidden.dtype, torch.float32)
    entropy = None
    if objective.top_entropy_quantile < 1:
        with torch.no_grad():
            flat = head.logprobs(hidden, tokens, entropy=True)[1]
        entropy = flat.new_zeros(mask.shape).masked_scatter(mask, flat)
    advantages = advantages.to(exact).reshape(len(mask), -1).expand_as(mask)
    targets = objective.targets(mask, advantages, entropy, num_items_in_batch, old=old_logprobs, ref=ref_logprobs)
    targets = targets.map(lambda x: x.detach()[mask])

    loss, logprobs = head_loss(head, hidden, tokens, targets, objective)
    sums = objective.sums(logprobs, targets)
    return loss, {name: sums[name] / max(len(tokens), 1) for name in _METRICS if name in sums}


_METRICS = ("kl", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "ratio/mean")
_OPTIONS = {
    *("importance_sampling_level", "epsilon", "epsilon_high", "delta", "use_bias_correction_kl"),
    *("top_entropy_quantile", "entropy_coef", "sapo_temperature_pos", "sapo_temperature_neg"),
    *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
}
