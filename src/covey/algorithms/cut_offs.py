"""Whether running out of tokens pays. An episode that is cut off never gets the penalty that ends a lost game."""

import torch
from torch import Tensor

from covey.functional._advantages import as_one_group
from covey.learn.batch import Batch
from covey.report.findings.of_episodes import CUT_OFF_PREFERRED
from covey.rollout.rewards import Rewards

_ROUNDING = 1e-9  # between two sums of the same rewards


def cut_off_metrics(batch: Batch, rewards: Rewards, scores: Tensor | None, across_groups: bool) -> dict[str, float]:
    """The share of episodes that were cut off, are trained on, and score higher than one that finished.

    scores: [P, G], by default the totals. across_groups: the baseline is not the siblings', so any two are compared.
    """
    scores = rewards.totals if scores is None else scores
    finished = rewards.finished[..., 0]
    is_trained = batch.by_group(batch.mask.any(1))
    ended = scores.where(finished & ~scores.isnan(), torch.inf)
    worst = (as_one_group(ended) if across_groups else ended).amin(1, keepdim=True)
    is_preferred = ~finished & is_trained & (scores > worst + _ROUNDING)
    return {CUT_OFF_PREFERRED: float(is_preferred[~rewards.failed].double().mean())}
