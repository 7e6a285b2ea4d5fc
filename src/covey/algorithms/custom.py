"""Users' own advantage estimators and objectives: what they are offered, and what they must return."""

from collections.abc import Callable

import torch
from torch import Tensor

from covey.calling import call_with
from covey.console import warn_once
from covey.errors import UsageError
from covey.functional._objective import Targets
from covey.learn.batch import Batch, Measurements
from covey.rollout.rewards import Rewards


def users_advantages(
    estimator: Callable[..., Tensor], batch: Batch, measured: Measurements, rewards: Rewards
) -> Tensor:
    per_token = {
        "token_rewards": rewards.per_token(batch.mask).float(),
        "mask": batch.mask,
        "values": measured.values,
        "old_logprobs": measured.old,
        "ref_logprobs": measured.ref,
    }
    offered = {name: None if x is None else batch.by_group(x) for name, x in per_token.items()}
    advantages = torch.as_tensor(call_with(estimator, rewards.totals.float(), **offered)).detach().cpu()
    shapes = rewards.totals.shape, batch.by_group(batch.mask).shape
    if advantages.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise UsageError(f"advantage_estimator returned the shape {list(advantages.shape)}, but must return {wanted}.")
    advantages = advantages.reshape(*rewards.totals.shape, -1).masked_fill(rewards.totals.isnan()[..., None], 0)
    if batch.failed and (advantages.isnan() & batch.by_group(batch.mask)).any():
        warn_once(
            rewards.rule.said,
            "estimator and failures",
            "A failed episode's reward is NaN, and advantage_estimator passed that on to other episodes, which get no "
            "advantage. Leave NaN out of its statistics, as torch.nanmean and torch.nanmedian do.",
        )
        return advantages.masked_fill(advantages.isnan(), 0)
    return advantages


def users_term(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def term(logprobs: Tensor, targets: Targets, **offered: Tensor) -> Tensor:
        known = {
            "old_logprobs": logprobs.detach() if targets.old is None else targets.old,
            "ref_logprobs": targets.ref,
            "advantages": targets.advantages,
            "rows": targets.row,
        }
        loss = call_with(function, logprobs=logprobs, **offered, **known)
        if not isinstance(loss, Tensor) or loss.shape != logprobs.shape or not loss.requires_grad:
            raise UsageError("objective must return one loss per token, computed from logprobs, ratio or entropy.")
        return loss

    return term
